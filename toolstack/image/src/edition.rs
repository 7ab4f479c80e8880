//! What sets one image of a host apart from another that is made of the same folder and parts.

use std::time::SystemTime;

use host_plan::Key;
use host_update::{Formats, Image, PublicKey};
use vm_settings::Updates;

use crate::keys::Keys;

pub struct Edition {
    pub image: Image,
    /// How long an update's first boot waits to be confirmed.
    pub trial_s: u32,
    /// Encrypts the plan of the boot archive.
    pub key: Key,
    /// Without a medium there are none.
    pub updates: Option<Updates>,
}

impl Edition {
    pub fn new(keys: &Keys, trial_s: u32) -> Self {
        let image = Image::made_at(SystemTime::now(), formats());
        let PublicKey { modulus, exponent } = keys.signing.public();
        let updates = Updates {
            formats: image.formats.0.clone(),
            trial_s,
            modulus,
            exponent,
            label_token: keys.label_token(),
        };
        Self { image, trial_s, key: keys.archive_key(), updates: Some(updates) }
    }

    /// Is for an image that no medium starts and that never leaves this machine. Its key is no
    /// secret.
    pub fn without_medium() -> Self {
        let image = Image::made_at(SystemTime::now(), formats());
        Self { image, trial_s: 0, key: Key::default(), updates: None }
    }
}

/// Every format on a host's disk that one image may convert and an older one then refuses.
fn formats() -> Formats {
    Formats::of(&[
        ("audit-spool", audit_db::spool::FORMAT.into()),
        ("toolstack-state", vm_settings::STATE_FORMAT),
        ("volume-table", volumes::FORMAT.into()),
    ])
}
