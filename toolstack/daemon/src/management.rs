//! The interface that the API is reached on, and its address. It waits for NetBack and for a DHCP
//! server for as long as they take; the serial line works meanwhile.

use std::convert::Infallible;

use linux_agent::{log, network};
use vm_settings::Address;
use xoar_api::ErrorKind;

use crate::devices::Readiness;
use crate::error::Result;
use crate::{PATIENCE, Toolstack};

const INTERFACE: &str = "eth0";

impl Toolstack {
    /// Returns once the interface has an address.
    pub fn connect_management(&'static self) -> Result<()> {
        let ends = persist(|| self.plug_management())?;
        persist(|| ends.wait_until(Readiness::Connected))?;
        network::wait_for_interface(INTERFACE, PATIENCE)?;
        network::set_up(INTERFACE)?;
        if let Some(address) = self.settings.service.management.address {
            return self.use_address(Some(address));
        }
        crate::spawn_vital(|| self.keep_a_lease())?;
        drop(self.address.lock_when(Option::is_some));
        Ok(())
    }

    fn keep_a_lease(&self) -> Result<Infallible> {
        let mac: xoar_config::Mac = self.settings.service.management.mac.parse()?;
        let mut wire = dhcp_client::Broadcast::open(INTERFACE)?;
        let mut client = dhcp_client::Client::new(mac.0, &self.settings.host);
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
        if let Some(Address { ip, prefix, .. }) = *self.address.lock() {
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
