//! One end's directory of a device, read from XenStore in one request. A backend reads every
//! device's two directories after each restart, so that request is most of what a device costs it.
//! Trusts nobody with the values.

use std::collections::BTreeMap;

use xenstore_client::{Client, Errno, Error, Transport};

enum Content {
    Unread,
    Whole(BTreeMap<String, String>),
    /// Some node is too large, is no text or is not ours to read. It may be none of those that matter.
    Irregular,
}

pub struct Directory {
    pub path: String,
    content: Content,
}

impl Directory {
    pub fn new(path: String) -> Self {
        Self { path, content: Content::Unread }
    }

    /// A node's value, with no control characters, as of the first call or later.
    pub fn read(
        &mut self,
        store: &mut Client<impl Transport>,
        name: &str,
    ) -> Result<Option<String>, Error> {
        if let Content::Unread = self.content {
            self.content = match store.read_children(&self.path) {
                Ok(nodes) => Content::Whole(nodes.unwrap_or_default()),
                Err(
                    Error::BadValue(_)
                    | Error::Refused {
                        errno: Errno::TooBig | Errno::Invalid | Errno::Denied, ..
                    },
                ) => Content::Irregular,
                Err(error) => return Err(error),
            };
        }
        match &self.content {
            Content::Whole(nodes) if !name.contains('/') => Ok(nodes.get(name).cloned()),
            _ => store.read_text(&format!("{}/{name}", self.path)),
        }
    }
}
