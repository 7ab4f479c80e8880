//! An import and an export, each as a whole command, against a guest's download of as many bytes.

use workloads::{Bench, Peer, Sizes, control};

use super::rig::{Rig, median};
use crate::results::folder;

const MIB: u32 = 64;

pub fn run(rig: &mut Rig) {
    let (file, copy) = (rig.file(MIB), rig.xoar.file("copy.img", ""));
    let import = rig.cost(MIB, |turn| rig.volume(&["import", &format!("sent-{turn}"), &file]));
    let export = rig.cost(MIB, |_| rig.volume(&["export", "sent-0", &copy]));
    let [sent, received] = [file, copy].map(|path| std::fs::read(path).expect("reading a file"));
    assert!(sent == received, "the export differs from the import");

    let (sizes, peer) =
        (&Sizes::COST, &Peer::start(rig.host.network.clone(), &folder().join("www")));
    let guest = &mut control::start_guest(rig.host.toolstack.control(), &peer.network, sizes);
    let mut meter = rig.meter();
    for _ in 0..rig.turns() {
        Bench { guest, peer, sizes, recorder: &mut meter }.download("download", MIB, "/dev/null");
    }
    rig.host.toolstack.control().destroy(control::GUEST);
    let download = median(&mut meter, "download");
    rig.record("pool-import", "MiB", [import, download.clone()]);
    rig.record("pool-export", "MiB", [export, download]);
}
