//! Whether a running host should take an update, or go back to an earlier image.
//!
//! An image converts what it finds on the disk to its own formats, and an older one then refuses
//! that. So no image may follow one with newer formats, and newer formats need the operator's word.

use crate::{Error, Image, Manifest};

pub struct Running {
    pub host: String,
    pub image: Image,
}

impl Running {
    /// `convert` accepts that the running image may be of no use as a fallback.
    pub fn admit(&self, update: &Manifest, convert: bool) -> Result<(), Error> {
        if update.host != self.host {
            return Err(Error::OtherHost { update: update.host.clone(), host: self.host.clone() });
        }
        let (update, running) = (&update.image, &self.image);
        if update.name <= running.name {
            let (update, running) = (update.name.clone(), running.name.clone());
            return Err(Error::NotNewer { update, running });
        }
        self.admit_successor(update)?;
        match update.formats.too_new_for(&running.formats) {
            Some(format) if !convert => Err(Error::Converts(format)),
            _ => Ok(()),
        }
    }

    /// Fails if `next` could not read what the running image may have written.
    pub fn admit_successor(&self, next: &Image) -> Result<(), Error> {
        match self.image.formats.too_new_for(&next.formats) {
            Some(format) => Err(Error::CannotRead { image: next.name.clone(), format }),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Formats;

    fn verdict(host: &str, name: &str, formats: &str, convert: bool) -> String {
        let image = |name: &str, formats: &str| Image {
            name: name.into(),
            formats: Formats(formats.into()),
        };
        let running = Running { host: "rack4".into(), image: image("5", "spool:2,table:9") };
        let update = Manifest { host: host.into(), image: image(name, formats), trial_s: 60 };
        running.admit(&update, convert).map_or_else(|error| error.to_string(), |()| "ok".into())
    }

    #[test]
    fn an_update_is_for_this_host_and_newer_than_what_runs() {
        assert_eq!(verdict("rack4", "6", "spool:2,table:9", false), "ok");
        assert!(verdict("rack5", "6", "spool:2,table:9", false).contains("for the host rack5"));
        for name in ["4", "5"] {
            assert!(verdict("rack4", name, "spool:2,table:9", false).contains("no newer"));
        }
    }

    #[test]
    fn a_newer_stored_format_needs_consent_and_an_older_one_is_refused() {
        let newer = verdict("rack4", "6", "spool:2,table:10", false);
        assert!(newer.contains("table in format 10") && newer.contains("--convert"), "{newer}");
        assert_eq!(verdict("rack4", "6", "spool:2,table:10", true), "ok");
        assert_eq!(verdict("rack4", "6", "moves:1,spool:2,table:9", false), "ok");
        let older = verdict("rack4", "6", "spool:1,table:10", true);
        assert!(older.contains("could not read") && older.contains("spool in format 2"), "{older}");
    }
}
