//! A short form of each benchmark's workload. They check their own results, and no time is judged.

use std::time::Duration;

use system_harness::{HostBuilder, Shell, part};
use workloads::control::{self, DISK, GUEST};
use workloads::{Bench, Figure, Load, Network, Peer, Sizes};
use xoar_lab::Lab;

use crate::HOST;

const SIZES: &Sizes = &Sizes::SHORT;

pub fn add_volumes(lab: HostBuilder) -> HostBuilder {
    lab.volume("scribbled", part("bin/hello")).volume(DISK, part("bench/disk"))
}

#[track_caller]
fn assert_rows(figures: &[Figure], rows: &[&str]) {
    for row in rows {
        let figure = figures.iter().find(|figure| figure.name == *row);
        assert!(figure.is_some_and(|figure| figure.value.is_normal()), "{row} in {figures:?}");
    }
}

#[test]
fn the_guests_workloads_give_their_figures() {
    let peer = Peer::start(Network::Lab(HOST.clone()), &HOST.home().join("www"));
    let mut guest = control::start_guest(&mut HOST.clone(), &peer.network, SIZES);
    let mut figures = Vec::new();
    let mut bench = Bench { guest: &mut guest, peer: &peer, sizes: SIZES, recorder: &mut figures };
    bench.postmark();
    bench.wget();
    bench.wget_for("wget-window", Duration::from_secs(1));
    bench.apache("ab", "netback", Load::Requests(SIZES.requests));
    bench.build_on_disk();
    bench.build_over_nfs("kernel-build-nfs");
    bench.read_store();
    assert_rows(&figures, &["postmark", "wget-null", "wget-disk", "wget-window", "ab"]);
    assert_rows(&figures, &["ab-longest", "kernel-build", "kernel-build-nfs", "xenstore-read"]);
    a_kernel_that_a_guest_wrote_to_is_read_again(&mut guest);
    // Destroying it would take longer, for Xen's scrubbing of its memory.
    HOST.xoar(&["pause", GUEST]).ok();
}

/// The Toolstack keeps kernels between creates. This shares the guest, which is slow to boot.
fn a_kernel_that_a_guest_wrote_to_is_read_again(writer: &mut Shell) {
    let create = || HOST.tiny_guest("kept").set("kernel='scribbled'").create(&["-p"]);
    create().ok();
    HOST.xoar(&["destroy", "kept"]).ok();
    HOST.xoar(&["block-attach", GUEST, "scribbled,raw,xvdb,rw"]).ok();
    writer.run("await /dev/xvdb && echo spoilt >/dev/xvdb && sync").ok();
    HOST.xoar(&["block-detach", GUEST, "xvdb"]).ok();
    assert!(create().fails().contains("is not a kernel"));
}

#[test]
fn the_control_planes_workloads_give_their_figures() {
    let mut figures = Vec::new();
    control::create(&mut HOST.clone(), SIZES, &mut figures);
    control::first_and_last(&mut HOST.clone(), SIZES, &mut figures);
    assert_rows(&figures, &["create-linux", "create-unikernel", "create-1st", "create-100th"]);
}

#[test]
fn a_lab_that_counts_no_instructions_gives_no_count() {
    let count = Lab::new(HOST.home()).monitor().unwrap().instructions();
    assert!(count.unwrap_err().to_string().contains("--icount"));
}
