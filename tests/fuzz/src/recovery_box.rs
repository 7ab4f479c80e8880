//! A backend that starts with any bytes in its recovery box. It ends up with each device open at
//! most once and connected, and with a box that gives the next life the same devices.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use backend::{Bus, Cache, DeviceId, Driver, Nodes, Start};
use linux_agent::{Record, SharedPages};

/// A copy's length and checksum follow the word that names the current copy.
const VALUE: usize = 12;

/// Each open device, and whether it is connected. It refuses some, as a real driver does.
#[derive(Debug, Default, PartialEq)]
struct Devices(BTreeMap<DeviceId, bool>);

impl Driver for Devices {
    const KIND: &str = "vbd";
    type Spec = (String, bool);
    type Link = (u32, Vec<u32>);

    fn spec(&self, _: DeviceId, _: &mut Nodes) -> Result<Self::Spec> {
        bail!("there is no XenStore")
    }

    fn link(&self, _: &mut Nodes) -> Result<Self::Link> {
        bail!("there is no XenStore")
    }

    fn open(&mut self, id: DeviceId, spec: &Self::Spec) -> Result<Vec<(&'static str, String)>> {
        ensure!(!spec.0.is_empty());
        assert_eq!(self.0.insert(id, false), None);
        Ok(Vec::new())
    }

    fn connect(&mut self, id: DeviceId, link: &Self::Link, _: Start) -> Result<()> {
        ensure!(link.0 != 0);
        assert_eq!(self.0.insert(id, true), Some(false));
        Ok(())
    }

    fn disconnect(&mut self, id: DeviceId) {
        assert_eq!(self.0.insert(id, false), Some(true));
    }

    fn close(&mut self, id: DeviceId) {
        assert_eq!(self.0.remove(&id), Some(false));
    }
}

/// If the first byte is odd, the rest is a value with a sound checksum. Otherwise it is the box.
pub fn load(input: &[u8]) {
    let ([sound], bytes) = crate::input::split(input);
    let pages = Arc::new(SharedPages::private(Cache::PAGES).unwrap());
    let bytes = &bytes[..bytes.len().min(pages.size() / 4)];
    if sound % 2 == 1 {
        Record::new(pages.clone(), 0, bytes.len()).store(bytes).unwrap();
    } else {
        pages.write(0, bytes);
    }
    let [first, second] = [(); 2].map(|()| {
        let mut devices = Devices::default();
        Bus::start(Cache::within(pages.clone()), &mut devices);
        devices
    });
    assert!(first.0.values().all(|connected| *connected));
    assert_eq!(first, second);
}

pub fn seeds() -> Vec<Vec<u8>> {
    let value = b"\x02\x05\x01\x04data\x01\x07\x01\x08\x05\x02\x04more\x00\x09\x02\x08\x09";
    let (pages, mut whole) = (Arc::new(SharedPages::private(1).unwrap()), [0; 64]);
    Record::new(pages.clone(), 0, value.len()).store(value).unwrap();
    let whole = pages.read_into(0, &mut whole[..VALUE + value.len()]).opaque();
    vec![[&[1][..], value].concat(), [&[0], whole].concat()]
}
