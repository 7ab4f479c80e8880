//! The volumes that guests get as they start, and a new config at a reboot.

use xen_abi::sys;

use crate::sim::Sim;
use crate::sim::world::TAKEN_MAC;

const CLONED: &str = "disk=['own,raw,xvda,rw,base=image']; user_data='#secret'";
const UEFI: &str = "type='hvm'; kernel=''; memory=128; bios='ovmf'";

fn provided(sim: &Sim) -> Vec<String> {
    sim.world().provided.keys().cloned().collect()
}

fn reboot(sim: &Sim) {
    sim.stop("web", sys::SHUTDOWN_reboot);
    sim.run_for(2);
}

#[test]
fn a_failed_create_deletes_what_it_has_made_and_nothing_that_was_there() {
    let (sim, good) = (Sim::new(), format!("{CLONED}; {UEFI}"));
    let bad = format!("{good}; vif=['mac={TAKEN_MAC}']");
    sim.launch("web", &bad).unwrap_err();
    assert_eq!(provided(&sim), [""; 0]);
    sim.launch("web", &good).unwrap();
    sim.destroy("web").unwrap();
    sim.launch("web", &bad).unwrap_err();
    assert_eq!(provided(&sim), ["own", "web.nvram"]);
}

#[test]
fn secrets_are_on_the_seed_and_nowhere_in_xenstore() {
    let sim = Sim::new();
    sim.launch("web", CLONED).unwrap();
    let seeds = sim.seeds();
    reboot(&sim);
    assert_eq!((seeds.len(), sim.seeds()), (1, seeds));
    assert!(sim.world().nodes().values().all(|value| !value.contains("secret")));
    assert!(!sim.config_without_secrets("web").unwrap().contains("secret"));
    let config = sim.config("web").unwrap();
    assert!(
        config.contains("user_data = \"#secret\"") && !config.contains("cloud-seed"),
        "{config}"
    );
    assert!(sim.detach_disk("web", "xvdz", true).unwrap_err().to_string().contains("the seed"));
}

#[test]
fn another_volume_is_not_taken_for_the_uefi_variables() {
    let sim = Sim::new();
    sim.world().provided.insert("data".into(), vec![1; 1 << 20]);
    let refusal = sim.launch("web", &format!("{UEFI}; nvram='data'")).unwrap_err().to_string();
    assert!(refusal.contains("no store of UEFI variables"), "{refusal}");
}

#[test]
fn a_reboot_takes_an_edited_config_and_a_new_seed() {
    let sim = Sim::new();
    sim.launch("web", CLONED).unwrap();
    let (first, edited) = (sim.seeds(), "name='web'; type='pvh'; kernel='tiny'; memory=12");
    sim.world().edited.insert("web".into(), format!("{edited}; disk=['own,,xvdb']; hostname='b'"));
    sim.mark_outdated("web").unwrap();
    assert_eq!(sim.describe("web").unwrap().memory_mib, 8);
    reboot(&sim);
    assert_eq!(sim.describe("web").unwrap().memory_mib, 12);
    assert_eq!(sim.disks("web").unwrap()[0].vdev, "xvdb");
    assert!(sim.seeds().len() == 1 && sim.seeds() != first);
}
