//! The keys of a stored guest that is the pattern for spares.

use serde::{Deserialize, Serialize};

use super::reader::Reader;
use crate::{Diagnostic, Guest, Refusal, settings};

pub const MAX_SPARES: u32 = 256;
/// A spare's name has this in front of its pattern's, and digits behind.
pub const SPARE_PREFIX: &str = "spare+";
/// This leaves room for those, and for the prefix of a QemuVM or a Gate.
const MAX_NAME: usize = 40;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spares {
    pub count: u32,
    /// A spare has booted once it has printed this. Without it, it has booted once it is idle.
    pub ready: Option<String>,
}

impl Guest {
    /// Whether several copies of this guest can run side by side.
    pub fn check_as_pattern(&self) -> Result<(), Refusal> {
        if self.name.len() > MAX_NAME {
            let help = format!("use {MAX_NAME} bytes");
            Err(Refusal::new("the name is too long for a guest with spares", help))
        } else if self.private.iter().any(|it| self.name.len() + it.name.len() + 4 > MAX_NAME) {
            let help = format!("use {} bytes for it and an application's together", MAX_NAME - 4);
            Err(Refusal::new("the name is too long for spares with private applications", help))
        } else if self.transaction.is_some() {
            let help = "remove one of them; a spare's own disks are thrown away in any case";
            Err(Refusal::new("a transaction cannot have spares", help))
        } else if self.vifs.iter().any(|vif| !vif.ip.is_empty()) {
            let help = "remove ip=, so that each takes its own from DHCP";
            Err(Refusal::new("all spares would have the same address", help))
        } else {
            Ok(())
        }
    }
}

impl Reader {
    pub(super) fn spares(&mut self, name: &str) -> Result<(), Diagnostic> {
        let ready = self.settings.text("spare_ready")?;
        self.guest.spares.ready = ready.map(|text| text.value).filter(|text| !text.is_empty());
        let Some(text) = self.settings.text("spares")? else { return Ok(()) };
        let count = settings::number("spares", text.trim()).map_err(|it| it.at(&text.span))?;
        if count > MAX_SPARES {
            return Err(text.span.error("too many spares", format!("give at most {MAX_SPARES}")));
        }
        (self.guest.spares.count, self.guest.name) = (count, name.into());
        let checked = if count == 0 { Ok(()) } else { self.guest.check_as_pattern() };
        checked.map_err(|refusal| refusal.at(&text.span))
    }
}
