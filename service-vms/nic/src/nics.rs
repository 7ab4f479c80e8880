//! This VM's NICs, as Linux shows them in sysfs. It trusts the kernel.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use linux_agent::network;
use vm_settings::network::Port;

const VIRTIO_NET: &str = "/sys/bus/virtio/drivers/virtio_net";
/// The frames that Linux queues for a NIC. The packet socket's buffer must fill first, because
/// only that tells the switch to hold its guests back.
const QUEUE_FRAMES: u32 = 4096;

struct Nic {
    /// The folder of its device.
    device: PathBuf,
    driver: String,
    interface: String,
}

impl Nic {
    fn read(&self, attribute: &str) -> String {
        let path = format!("/sys/class/net/{}/{attribute}", self.interface);
        fs::read_to_string(path).unwrap_or_default().trim_end().into()
    }

    fn mtu(&self) -> u32 {
        self.read("mtu").parse().unwrap_or(0)
    }

    fn has_link(&self) -> bool {
        self.read("carrier") == "1"
    }

    fn is_virtio(&self) -> bool {
        self.driver == "virtio_net"
    }

    fn tell_virtio(&self, verb: &str) -> Result<()> {
        let name = self.device.file_name().unwrap_or_default();
        fs::write(format!("{VIRTIO_NET}/{verb}"), name.as_encoded_bytes())
            .with_context(|| format!("cannot {verb} the driver of {}", name.display()))
    }

    fn bring_up(&self) -> Result<()> {
        network::set_queue_length(&self.interface, QUEUE_FRAMES)?;
        network::set_promiscuous(&self.interface)?;
        network::set_up(&self.interface)
    }
}

/// They are in the order in which the VM's file assigns them.
pub struct Nics(Vec<Nic>);

impl Nics {
    /// Waits for that many, and brings them up.
    pub fn find(count: usize) -> Result<Self> {
        let find = |number| {
            let interface = format!("eth{number}");
            network::wait_for_interface(&interface, Duration::from_secs(30))
                .context("no driver took the NIC; docs/linux.md lists those that there are")?;
            let device = fs::canonicalize(format!("/sys/class/net/{interface}/device"))?;
            let driver = fs::read_link(device.join("driver"))?;
            let driver = driver.file_name().unwrap_or_default().to_string_lossy().into();
            let nic = Nic { device, driver, interface };
            nic.bring_up().map(|()| nic)
        };
        let mut nics = (0..count).map(find).collect::<Result<Vec<_>>>()?;
        nics.sort_by(|a, b| a.device.cmp(&b.device));
        Ok(Self(nics))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn interface(&self, port: usize) -> Option<&str> {
        self.0.get(port).map(|nic| &*nic.interface)
    }

    pub fn links(&self) -> Vec<bool> {
        self.0.iter().map(Nic::has_link).collect()
    }

    pub fn describe(&self) -> Vec<Port> {
        let describe = |nic: &Nic| Port {
            mac: nic.read("address"),
            driver: nic.driver.clone(),
            link: nic.has_link(),
            mtu: nic.mtu(),
        };
        self.0.iter().map(describe).collect()
    }

    /// Most NICs drop their link for this, so an MTU is never lowered.
    pub fn raise_mtu(&self, mtu: u16) -> Result<()> {
        for nic in self.0.iter().filter(|nic| nic.mtu() < mtu.into()) {
            network::set_mtu(&nic.interface, mtu.into()).with_context(|| {
                format!("the NIC's driver, {}, takes no MTU of {mtu}", nic.driver)
            })?;
        }
        Ok(())
    }

    /// Linux's virtio-net reads the state of its link when it takes a device, and not when it
    /// resumes. After a rollback it would show the link as it was at the snapshot, so a bond's
    /// are taken from their driver before that, and given back by [`Self::bind_virtio`].
    pub fn unbind_virtio(&self) -> Result<()> {
        self.0.iter().filter(|nic| nic.is_virtio()).try_for_each(|nic| nic.tell_virtio("unbind"))
    }

    pub fn bind_virtio(&mut self) -> Result<()> {
        for nic in self.0.iter_mut().filter(|nic| nic.is_virtio()) {
            nic.tell_virtio("bind")?;
            let interface = fs::read_dir(nic.device.join("net"))?.next();
            let interface = interface.context("virtio-net has made no interface")??;
            nic.interface = interface.file_name().to_string_lossy().into();
            nic.bring_up()?;
        }
        Ok(())
    }
}
