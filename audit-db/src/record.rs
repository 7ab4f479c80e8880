//! One entry of the log: Xen's record and the boot that it belongs to.
//!
//! The spool stores these fields in this order, so changing them needs a new [`crate::spool`] format.

use serde::{Deserialize, Serialize};
use xen_abi::{sys, text};

/// What happened: one of Xen's `XOAR_AUDIT_*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kind(pub u32);

impl Kind {
    const NAMES: [(u32, &str); 23] = [
        (sys::XOAR_AUDIT_boot, "boot"),
        (sys::XOAR_AUDIT_shutdown, "shutdown"),
        (sys::XOAR_AUDIT_create, "create"),
        (sys::XOAR_AUDIT_destroy, "destroy"),
        (sys::XOAR_AUDIT_pause, "pause"),
        (sys::XOAR_AUDIT_unpause, "unpause"),
        (sys::XOAR_AUDIT_link, "link"),
        (sys::XOAR_AUDIT_unlink, "unlink"),
        (sys::XOAR_AUDIT_upgrade, "upgrade"),
        (sys::XOAR_AUDIT_hold, "hold"),
        (sys::XOAR_AUDIT_release, "release"),
        (sys::XOAR_AUDIT_refusal, "refusal"),
        (sys::XOAR_AUDIT_restarts, "restarts"),
        (sys::XOAR_AUDIT_clock, "clock"),
        (sys::XOAR_AUDIT_rename, "rename"),
        (sys::XOAR_AUDIT_update, "update"),
        (sys::XOAR_AUDIT_confirm, "confirm"),
        (sys::XOAR_AUDIT_move_out, "move_out"),
        (sys::XOAR_AUDIT_move_in, "move_in"),
        (sys::XOAR_AUDIT_move_end, "move_end"),
        (sys::XOAR_AUDIT_resume, "resume"),
        (sys::XOAR_AUDIT_manifest, "manifest"),
        (sys::XOAR_AUDIT_verdict, "verdict"),
    ];

    pub fn names() -> impl Iterator<Item = &'static str> {
        Self::NAMES.into_iter().map(|(_, name)| name)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|entry| entry.1 == name).map(|entry| Self(entry.0))
    }

    /// A kind that only a newer Xen knows is kept under its number.
    pub(crate) fn name(self) -> String {
        let known = Self::NAMES.iter().find(|entry| entry.0 == self.0);
        known.map_or_else(|| self.0.to_string(), |entry| entry.1.into())
    }
}

/// A VM. Host, boot and serial number identify it; its name and domain id may be used again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Party {
    pub serial: u64,
    pub domid: u16,
    pub class: u8,
    pub name: String,
}

impl Party {
    fn from_xen(party: &xen_abi::Party) -> Option<Self> {
        let &xen_abi::Party { serial, domid, vm_class: class, .. } = party;
        let name = text::read(&party.name);
        // The subject of a verdict has ended, and has only its name.
        (serial != 0 || !name.is_empty()).then(|| Self { serial, domid, class, name: name.into() })
    }
}

/// `xoar.h` says what the parties and the detail are for each kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub boot: [u8; 16],
    /// From 1 in each boot.
    pub sequence: u64,
    /// By the host's clock, since 1970.
    pub time_ns: u64,
    pub kind: Kind,
    pub count: u32,
    pub actor: Option<Party>,
    pub subject: Option<Party>,
    pub object: Option<Party>,
    /// The subject's; zeros for none.
    pub image_hash: [u8; 32],
    pub detail: String,
}

impl Record {
    pub fn from_xen(boot: [u8; 16], record: &xen_abi::Record) -> Self {
        Self {
            boot,
            sequence: record.sequence,
            time_ns: record.wallclock_ns,
            kind: Kind(record.kind),
            count: record.count,
            actor: Party::from_xen(&record.actor),
            subject: Party::from_xen(&record.subject),
            object: Party::from_xen(&record.object),
            image_hash: record.image_hash,
            detail: text::read(&record.detail).into(),
        }
    }
}
