//! A fuzz target for each parser: a function that takes any bytes, and panics if the parser does
//! or if what it accepted breaks a rule that its callers rely on.
//!
//! `scripts/fuzz.sh` drives them with libFuzzer, and `tests/quick.rs` with seeded mutations.

mod api;
mod audit;
mod build_request;
mod config;
mod dhcp;
mod disk;
mod disk_image;
mod gpt;
mod input;
mod kernel;
mod manifests;
mod mover;
mod net;
mod pipes;
mod pool;
mod private;
mod recovery_box;
mod rings;
mod saved_guest;
mod splices;
mod transactions;
mod updates;
mod volume_stream;
mod xenstore;

use input::files;

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// Inputs that the parser accepts, to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

const fn target(name: &'static str, run: fn(&[u8]), seeds: fn() -> Vec<Vec<u8>>) -> Target {
    Target { name, run, seeds }
}

pub const TARGETS: &[Target] = &[
    target("xenstore-requests", xenstore::requests, xenstore::request_seeds),
    target("xenstore-steps", xenstore::steps, xenstore::step_seeds),
    target("block-ring", rings::block, rings::block_seeds),
    target("net-ring", rings::net, rings::net_seeds),
    target("net-frame", net::frame, net::seeds),
    target("recovery-box", recovery_box::load, recovery_box::seeds),
    target("build-request", build_request::decode, build_request::seeds),
    target("kernel-elf", kernel::elf, kernel::elf_seeds),
    target("kernel-packing", kernel::packing, kernel::packing_seeds),
    target("config", config::read, config::seeds),
    target("dhcp", dhcp::reply, dhcp::seeds),
    target("api-route", api::route, api::route_seeds),
    target("api-body", api::body, api::body_seeds),
    target("gpt", gpt::open, gpt::seeds),
    target("pool", pool::open, pool::seeds),
    target("qcow2", disk_image::clusters, disk_image::seeds),
    target("volume-stream", volume_stream::extents, volume_stream::seeds),
    target("age", saved_guest::encrypted, saved_guest::encrypted_seeds),
    target("saved-guest", saved_guest::records, saved_guest::record_seeds),
    target("audit-record", audit::record, audit::record_seeds),
    target("audit-spool", audit::spool, audit::spool_seeds),
    target("rules", manifests::rules, manifests::rule_seeds),
    target("guard", manifests::guard, net::seeds),
    target("dns", manifests::dns, manifests::dns_seeds),
    target("tls-hello", manifests::tls, manifests::tls_seeds),
    target("http-head", manifests::http, manifests::http_seeds),
    target("splice", splices::splice, splices::splice_seeds),
    target("gate-tcp", splices::connection, splices::connection_seeds),
    target("tx-rule", transactions::rule, transactions::rule_seeds),
    target("tx-report", transactions::report, transactions::report_seeds),
    target("tx-disk", transactions::disk, transactions::disk_seeds),
    target("private-text", private::text, private::text_seeds),
    target("private-answers", private::answers, private::answer_seeds),
    target("ssh-agent", private::agent, private::agent_seeds),
    target("nic-pipes", pipes::peer, pipes::seeds),
    target("mover-message", mover::message, mover::seeds),
    target("update-head", updates::head, updates::head_seeds),
    target("update-slots", updates::slots, updates::slot_seeds),
];

impl Target {
    pub fn named(name: &str) -> Option<&'static Self> {
        TARGETS.iter().find(|target| target.name == name)
    }

    /// The seeds, and the inputs in `samples/NAME`: more seeds, and those that once failed.
    pub fn inputs(&self) -> Vec<Vec<u8>> {
        [(self.seeds)(), files(&format!("tests/fuzz/samples/{}", self.name), "")].concat()
    }
}
