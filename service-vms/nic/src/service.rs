//! The life of a NIC VM. It has a [`Relay`] on each vCPU, and its first thread follows the links.

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::thread;

use anyhow::Result;
use linux_agent::network::LinkChanges;
use linux_agent::{Bell, Privcmd, SharedPages, log, wait};
use xen_abi::DOMID_SELF;
use xenstore_client::{Client, Permission, persistently, xenbus};

use crate::adapter::Adapter;
use crate::connection::{self, Connection, DIRECTORY, OFFER, Offer, UPLINK, Word};
use crate::relay::Relay;

pub fn serve(settings: vm_settings::Nic) -> Result<Infallible> {
    let (workers, own) = (crate::workers()?, Privcmd::open()?.info(DOMID_SELF)?.domid);
    SharedPages::allow_giving(workers * connection::PAGES)?;
    let mut adapter = Adapter::find(settings.nics, &settings.bridges, workers)?;
    let restarts = linux_agent::snapshot()?;
    adapter.resume()?;
    let (links, request) = (LinkChanges::open()?, Bell::new()?);
    adapter.await_link(restarts);
    adapter.follow_links();

    let offers = (0..workers).map(|worker| {
        crate::steer_new_ports(worker, workers)?;
        Connection::offer(settings.netback)
    });
    let (connections, headers): (Vec<_>, _) = offers.collect::<Result<_>>()?;
    let header = connections[0].header.clone();
    let failovers = (0..workers).map(|_| Bell::new()).collect::<Result<Vec<_>, _>>()?;
    let (adapter, request) = (&adapter, &request);
    let mut offer = Some(Offer { restarts, headers }.to_string());
    let mut follow = || -> Result<Infallible> {
        let (mut store, mut shown) = (Client::open()?, None);
        let readers = [Permission::owner(own), Permission::read(settings.netback)];
        persistently(|| store.mkdir(DIRECTORY))?;
        persistently(|| store.set_permissions(DIRECTORY, &readers))?;
        loop {
            links.clear();
            request.clear();
            if adapter.follow_links() {
                failovers.iter().for_each(Bell::ring);
            }
            let wanted = header.get(Word::WantedMtu);
            if let Err(error) = adapter.raise_mtu(wanted.try_into().unwrap_or(0)) {
                log!("{error:#}");
            }
            let uplink = adapter.describe();
            header.set(Word::Path, adapter.bond.path());
            header.set(Word::Mtu, uplink.ports.iter().map(|port| port.mtu).min().unwrap_or(0));
            if shown.as_ref() != Some(&uplink) {
                persistently(|| store.write(&format!("{DIRECTORY}/{UPLINK}"), uplink.to_string()))?;
                shown = Some(uplink);
            }
            header.clear(Word::WantedMtu, wanted);
            if let Some(offer) = offer.take() {
                persistently(|| store.write(&format!("{DIRECTORY}/{OFFER}"), &offer))?;
                persistently(|| store.write(xenbus::READY, restarts.to_string()))?;
            }
            wait(&[links.as_fd(), request.as_fd()], None)?;
        }
    };
    thread::scope(|scope| {
        for (vcpu, (connection, failover)) in connections.into_iter().zip(&failovers).enumerate() {
            scope.spawn(move || {
                let Err(error) = Relay { connection, adapter, failover, request }.run(vcpu);
                linux_agent::crash(&error)
            });
        }
        let Err(error) = follow();
        linux_agent::crash(&error)
    })
}
