//! The `bridge`, `bond` and `management` lists of `host.cfg`.

use std::hash::Hasher;
use std::net::Ipv4Addr;

use vm_settings::network::Standing;
use vm_settings::{Address, Management};

use crate::service::pick;
use crate::spec::{required, values};
use crate::{BridgeSite, BridgeSpec, Class, Mac, Refusal, Service, spec, spelling};

const DEFAULT_PORT: u16 = 443;

/// A service VM's domain id follows from its place in the plan.
fn domid(index: usize) -> u16 {
    index as u16 + 1
}

/// Gives a bridge to its NetBack.
pub fn add_bridge(services: &mut [Service], text: &str) -> Result<(), Refusal> {
    let spec: BridgeSpec = text.parse()?;
    let index = pick(services, Class::NetBack, "backend", spec.backend.as_deref())?;
    let netback = &services[index];
    let named = services.iter().enumerate().map(|(index, vm)| (vm.name.as_str(), domid(index)));
    let site = BridgeSite {
        name: &netback.name,
        has_nic: !netback.devices.is_empty(),
        bridges: &netback.bridges,
        toolstacks: &Vec::from_iter(named.filter(|(name, _)| netback.is_delegated_to(name))),
    };
    spec.check(&site)?;
    let bridge = spec.on(&site, Standing::Declared);
    services[index].bridges.push(bridge);
    Ok(())
}

/// Makes a bond of a NetBack's NICs.
pub fn add_bond(services: &mut [Service], text: &str) -> Result<(), Refusal> {
    let [backend, mode] = values(text, ["backend", "mode"])?;
    let netback = &mut services[pick(services, Class::NetBack, "backend", backend)?];
    let (message, help) = if let Some(mode) = mode.filter(|it| !["active-backup", "1"].contains(it))
    {
        let help = "write mode=active-backup, and take the switch's ports out of their LAG";
        (format!("a bond has no mode `{mode}`"), help)
    } else if netback.devices.len() < 2 {
        let help = "give it an assign_pci_device line for each port, also of one card";
        (format!("`{}` has fewer than two NICs", *netback.name), help)
    } else if std::mem::replace(&mut netback.is_bond, true) {
        (format!("`{}` has a bond already", *netback.name), "keep one")
    } else {
        return Ok(());
    };
    Err(Refusal::new(message, help))
}

/// Gives a Toolstack its address.
pub fn add_management(services: &mut [Service], host: &str, text: &str) -> Result<(), Refusal> {
    let keys = ["toolstack", "bridge", "backend", "address", "gateway", "port", "mac"];
    let [toolstack, bridge, backend, ip, gateway, port, mac] = values(text, keys)?;
    let index = pick(services, Class::Toolstack, "toolstack", toolstack)?;
    let toolstack = &services[index].name.value;

    let usable = services
        .iter()
        .filter(|vm| vm.is_delegated_to(toolstack) && backend.is_none_or(|name| *vm.name == name))
        .flat_map(|vm| vm.bridges.iter().map(move |bridge| (vm, bridge)))
        .filter(|(_, bridge)| bridge.is_given_to(domid(index)))
        .map(|(vm, bridge)| (vm.name.as_str(), bridge.name.as_str()));
    let Some((backend, bridge)) =
        usable.clone().find(|(_, name)| bridge.is_none_or(|b| b == *name))
    else {
        let message = format!("no NetBack that is delegated to `{toolstack}` has such a bridge");
        let help = match usable.clone().next() {
            Some(_) => spelling::one_of(bridge.unwrap_or_default(), usable.map(|(_, name)| name)),
            None => format!(
                "declare a bridge, and add allow_delegation(\"{toolstack}\") to its NetBack"
            ),
        };
        return Err(Refusal::new(message, help));
    };
    let port = port.map(|port| spec::parse::<std::num::NonZeroU16>("port", port, "1 to 65535"));
    let management = Management {
        backend: backend.into(),
        bridge: bridge.into(),
        mac: mac.map_or(Ok(derived_mac(host, toolstack)), str::parse)?.to_string(),
        address: address(required("address", ip)?, gateway)?,
        port: port.transpose()?.map_or(DEFAULT_PORT, u16::from),
    };

    let ip = |management: &Management| management.address.map(|address| address.ip);
    let clashes = |other: &Management| {
        (&other.backend, &other.bridge) == (&management.backend, &management.bridge)
            && (other.mac == management.mac || ip(other).is_some() && ip(other) == ip(&management))
    };
    if let Some(other) = services.iter().find(|vm| vm.management.as_ref().is_some_and(clashes)) {
        let message = format!("`{}` has this address on {bridge} already", *other.name);
        return Err(Refusal::new(message, "give each Toolstack its own"));
    }
    match services[index].management.replace(management) {
        Some(_) => Err(Refusal::new("the Toolstack has an address already", "keep one")),
        None => Ok(()),
    }
}

/// `None` for DHCP.
fn address(text: &str, gateway: Option<&str>) -> Result<Option<Address>, Refusal> {
    const HELP: &str = "write address=192.0.2.10/24, or address=dhcp";
    if text.eq_ignore_ascii_case("dhcp") {
        let refusal = Refusal::new("the DHCP server names the gateway", "remove gateway=");
        return gateway.map_or(Ok(None), |_| Err(refusal));
    }
    let (ip, prefix) = text
        .split_once('/')
        .and_then(|(ip, prefix)| Some((ip.parse::<Ipv4Addr>().ok()?, prefix.parse::<u8>().ok()?)))
        .filter(|(_, prefix)| (1..=32).contains(prefix))
        .ok_or_else(|| Refusal::new(format!("`{text}` is not an address with its prefix"), HELP))?;
    let gateway: Option<Ipv4Addr> =
        gateway.map(|text| spec::parse("gateway", text, "192.0.2.1")).transpose()?;
    if gateway.is_some_and(|gateway| (gateway.to_bits() ^ ip.to_bits()) >> (32 - prefix) != 0) {
        return Err(Refusal::new(format!("the gateway is outside {text}"), "correct one of them"));
    }
    Ok(Some(Address { ip, prefix, gateway }))
}

/// A locally administered address that is the same in every image of this host.
fn derived_mac(host: &str, toolstack: &str) -> Mac {
    let mut hash = fnv::FnvHasher::default();
    hash.write(format!("{toolstack}@{host}").as_bytes());
    let [a, b, c, d, e, ..] = hash.finish().to_le_bytes();
    Mac([0x02, a, b, c, d, e])
}
