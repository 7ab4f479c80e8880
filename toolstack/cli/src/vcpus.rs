//! `xoar vcpu-list`, with `xl`'s columns.

use anyhow::Result;
use serde_json::json;
use xoar_api::{Guest, Route, Vcpu};

use crate::guests::list::fetch;
use crate::session::Session;

pub fn list(session: &Session, names: &[String]) -> Result<()> {
    let (client, mut all) = (session.client()?, Vec::new());
    for guest in fetch::<Guest>(&client, names, Route::Guests, Route::Guest)? {
        match client.call::<Vec<Vcpu>>(&Route::Vcpus(guest.name.clone())) {
            // It is still being built, or has just ended.
            Err(xoar_client::Error::Refused(_)) if names.is_empty() => {}
            vcpus => all.extend(vcpus?.into_iter().map(|vcpu| (guest.clone(), vcpu))),
        }
    }
    let objects = all.iter().map(|(guest, vcpu)| {
        let mut object = json!(vcpu);
        (object["name"], object["domid"]) = (json!(guest.name), json!(guest.domid));
        object
    });
    session.show(&Vec::from_iter(objects), |_| {
        say!("Name                                ID  VCPU   CPU State   Time(s) Affinity (Hard / Soft)");
        for (Guest { name, domid, .. }, vcpu) in &all {
            let mark = |on, letter| if on { letter } else { '-' };
            let (cpu, state) = match vcpu.cpu {
                Some(cpu) => (cpu.to_string(), format!("{}{}-", mark(vcpu.running, 'r'), mark(vcpu.blocked, 'b'))),
                None => ("-".into(), "--p".into()),
            };
            let time = vcpu.cpu_ns as f64 / 1e9;
            let Vcpu { id, hard_affinity: hard, soft_affinity: soft, .. } = vcpu;
            say!("{name:<32} {domid:>5} {id:>5} {cpu:>5} {state:>5} {time:>9.1}  {hard} / {soft}");
        }
    })
}
