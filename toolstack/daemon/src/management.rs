//! The interface that the API is reached on, and its address. It waits for NetBack and for a DHCP
//! server for as long as they take; the serial line works meanwhile.

use std::convert::Infallible;
use std::sync::Arc;

use linux_agent::{log, network};
use vm_settings::Address;
use xoar_api::{ErrorKind, Fault};
use xoar_guests::PATIENCE;
use xoar_guests::sync::Monitor;
use xoar_guests::xenbus::Readiness;

use crate::error::Result;
use crate::own_devices::OwnDevices;
use crate::vm::{Vm, spawn_vital};

const INTERFACE: &str = "eth0";

pub struct Management {
    vm: Arc<Vm>,
    address: Monitor<Option<Address>>,
}

impl Management {
    pub fn new(vm: &Arc<Vm>) -> Self {
        Self { vm: vm.clone(), address: Monitor::default() }
    }

    pub fn address(&self) -> Option<Address> {
        *self.address.lock()
    }

    /// Returns once the interface has an address.
    pub fn connect(self: &Arc<Self>, devices: &OwnDevices) -> Result<()> {
        let ends = persist(|| devices.plug_management())?;
        persist(|| Ok(ends.wait_until(Readiness::Connected, PATIENCE)?))?;
        network::wait_for_interface(INTERFACE, PATIENCE)?;
        network::set_up(INTERFACE)?;
        if let Some(address) = self.vm.settings().management.address {
            return self.use_address(Some(address));
        }
        spawn_vital(self, |management| management.keep_a_lease())?;
        drop(self.address.lock_when(Option::is_some));
        Ok(())
    }

    fn keep_a_lease(&self) -> Result<Infallible> {
        let mac: xoar_config::Mac = self.vm.settings().management.mac.parse()?;
        let mut wire = dhcp_client::Broadcast::open(INTERFACE)?;
        let mut client = dhcp_client::Client::new(mac.0, self.vm.host_name());
        loop {
            let address = client.next_change(&mut wire)?;
            match address {
                Some(Address { ip, prefix, .. }) => log!("DHCP: the address is {ip}/{prefix}"),
                None => log!("DHCP: the lease has ended"),
            }
            self.use_address(address)?;
        }
    }

    fn use_address(&self, new: Option<Address>) -> Result<()> {
        if let Some(Address { ip, prefix, .. }) = self.address() {
            network::remove_address(INTERFACE, ip, prefix)?;
        }
        if let Some(Address { ip, prefix, gateway }) = new {
            network::add_address(INTERFACE, ip, prefix)?;
            // A server may name a gateway that is out of reach. The API works without one.
            if let Some(Err(error)) = gateway.map(network::add_default_route) {
                log!("{error:#}");
            }
        }
        self.address.update(|address| *address = new);
        Ok(())
    }
}

/// Repeats a step for as long as it only times out.
fn persist<T>(step: impl Fn() -> Result<T>) -> Result<T> {
    loop {
        match step() {
            Err(error) if error.kind() == ErrorKind::Timeout => {
                log!("the management interface: {error}")
            }
            outcome => return outcome,
        }
    }
}
