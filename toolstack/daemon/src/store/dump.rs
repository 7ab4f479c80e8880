//! Walks a part of XenStore for the API. Guests have written it, so the walk is bounded.

use xenstore_client::{Errno, path::home};
use xoar_api::StoreNode;

use super::Store;
use crate::Toolstack;
use crate::error::{Result, refusal};

const MAX_DUMP_BYTES: usize = 4 << 20;

impl Toolstack {
    /// The subtree at `root`, or everything that this Toolstack may read.
    pub fn dump_store(&self, root: Option<String>) -> Result<Vec<StoreNode>> {
        let asked = root.filter(|root| root != "/");
        let mut todo = match &asked {
            Some(root) => vec![root.trim_end_matches('/').to_owned()],
            None => self.readable_roots()?,
        };
        let (mut store, mut nodes, mut bytes) = (Store::open()?, Vec::new(), 0);
        while let Some(path) = todo.pop() {
            let value = match store.read(&path) {
                Ok(Some(value)) => String::from_utf8_lossy(&value.opaque()).into_owned(),
                Ok(None) => continue,
                Err(error) if error.errno() == Some(Errno::Denied) => {
                    if asked.as_ref() == Some(&path) {
                        return Err(refusal!(Forbidden, "{error}"));
                    }
                    continue;
                }
                Err(error) if error.errno() == Some(Errno::Invalid) => {
                    return Err(refusal!(Invalid, "{path:?} is not a XenStore path"));
                }
                Err(error) => return Err(error.into()),
            };
            bytes += size_of::<StoreNode>() + path.len() + value.len();
            if bytes > MAX_DUMP_BYTES {
                return Err(refusal!(TooLarge, "over {MAX_DUMP_BYTES} bytes; name a subtree"));
            }
            let mut children = store.directory(&path)?;
            children.sort();
            todo.extend(children.iter().rev().map(|child| format!("{path}/{child}")));
            nodes.push(StoreNode { path, value });
        }
        match asked {
            Some(root) if nodes.is_empty() => {
                Err(refusal!(NotFound, "there is no node {root:?} that this Toolstack may read"))
            }
            _ => Ok(nodes),
        }
    }

    /// In falling order.
    fn readable_roots(&self) -> Result<Vec<String>> {
        let mut roots = Vec::new();
        for domain in self.domains()?.iter().rev() {
            let home = home(domain.domid);
            if domain.domid == self.domid || domain.owner() == Some(self.domid) {
                roots.push(home);
            } else {
                roots.extend([format!("{home}/status"), format!("{home}/backend")]);
            }
        }
        Ok(roots)
    }
}
