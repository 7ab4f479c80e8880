//! What tells the two hosts of a lab apart, although they are made from one folder.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use xoar_config::{Host, Mac};

use crate::network::FIRST_LEASE;

/// PostgreSQL's limit for a role's name, less `host-`.
const MAX_NAME: usize = 58;

/// Returns the host with that number. The first is `host` itself. The second has `-2` after its
/// name, and each of its Toolstacks has another MAC and the next address that is free.
pub fn member(host: &Host, number: u8) -> Result<Host> {
    let mut second = host.clone();
    second.name += "-2";
    ensure!(second.name.len() <= MAX_NAME, "{} is too long a name for two hosts", host.name);
    let addresses = host.services.iter().filter_map(|vm| vm.management.as_ref()?.address);
    let mut taken = BTreeSet::from_iter(addresses.map(|address| address.ip));
    for vm in &mut second.services {
        let Some(management) = &mut vm.management else { continue };
        let cannot = |fix| format!("two hosts cannot both have {}; {fix}", *vm.name);
        let address = management.address.as_mut();
        let address = address.with_context(|| cannot("give it an address in place of DHCP"))?;
        let [a, b, c, own] = address.ip.octets();
        let mut later = (own..FIRST_LEASE).map(|last| Ipv4Addr::new(a, b, c, last));
        let free = later.find(|ip| taken.insert(*ip));
        address.ip = free.with_context(|| cannot("leave an address free between its and 100"))?;
        let Mac(mut mac) = management.mac.parse()?;
        // Another of the ranges that are administered locally.
        mac[0] = (mac[0] ^ 4) | 2;
        management.mac = Mac(mac).to_string();
    }
    Ok(if number == 1 { host.clone() } else { second })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str) -> Host {
        let folder = format!("{}/../../configs/hosts/{name}", env!("CARGO_MANIFEST_DIR"));
        Host::read(folder).unwrap().value
    }

    #[test]
    fn no_two_toolstacks_of_a_pair_share_an_address_or_a_mac() {
        let hosts = [1, 2].map(|number| member(&read("partitioned"), number).unwrap());
        assert_eq!(hosts.each_ref().map(|host| &*host.name), ["partitioned", "partitioned-2"]);
        let all = || hosts.iter().flat_map(|host| &host.services).flat_map(|vm| &vm.management);
        assert_eq!(BTreeSet::from_iter(all().map(|it| it.address.unwrap().ip)).len(), 4);
        assert_eq!(BTreeSet::from_iter(all().map(|it| &it.mac)).len(), 4);
    }

    #[test]
    fn a_toolstack_with_dhcp_or_the_last_address_is_refused() {
        let mut host = read("public-cloud");
        let mut refusal = |change: fn(&mut vm_settings::Management)| {
            host.services.iter_mut().flat_map(|vm| &mut vm.management).for_each(change);
            member(&host, 1).unwrap_err().to_string()
        };
        let last = refusal(|it| it.address.as_mut().unwrap().ip = Ipv4Addr::new(10, 0, 2, 99));
        assert!(last.contains("leave an address free"), "{last}");
        assert!(refusal(|it| it.address = None).contains("in place of DHCP"));
    }
}
