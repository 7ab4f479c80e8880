//! What the manifests let a tenant and the controller do.

use serde_json::json;
use xoar_fleet::resources::Pod;

use crate::rig::{self, wait_until};
use crate::support::plane::object;

#[test]
fn a_tenant_writes_only_its_own_guests_and_cannot_keep_one_that_it_has_deleted() {
    let (rig, _controller) = rig::take();
    rig.kubectl("create rolebinding ann --namespace blue --clusterrole xoar-tenant --user ann");
    rig.create("red/theirs", json!({}));
    let ann = |command: &str, input| rig.plane.kubectl(&format!("--as ann {command}"), &input);
    ann("create -f -", object("Guest", "blue/web", json!({"image": "os", "memory": "256Mi"})))
        .unwrap();
    let guest = rig.await_running("blue/web");
    assert!(ann("get images", json!(null)).unwrap().contains("Ready"));
    for command in [
        "get guests --namespace red",
        "get events --namespace red",
        "get pods --namespace xoar-system",
        "get hosts",
        "delete image os",
        "run pod --image x --namespace blue",
        "patch guest web --namespace blue --subresource status --type merge --patch {}",
    ] {
        assert!(ann(command, json!(null)).unwrap_err().contains("Forbidden"), "{command}");
    }
    // A field that could name a volume or a permit does not exist.
    let thief = object(
        "Guest",
        "blue/thief",
        json!({"image": "os", "memory": "256Mi", "volume": "theirs"}),
    );
    assert!(ann("create -f -", thief).unwrap_err().contains("unknown field"));

    let theirs = rig.only_copy(&rig.await_running("red/theirs"));
    rig.only_copy(&guest);
    rig.patch("blue/web", json!({"metadata": {"finalizers": null}})).unwrap();
    rig.delete("blue/web");
    wait_until("its Pods to go", || rig.list::<Pod>().len() == 2);
    assert_eq!(rig.world().hosts.values().map(|host| host.vms.len()).sum::<usize>(), 1);
    assert_eq!(rig.only_copy(&rig.await_running("red/theirs")), theirs);
    rig.clear();
}

#[test]
fn the_controllers_account_runs_no_container_and_reads_no_other_secret() {
    let (rig, _controller) = rig::take();
    let account = "--as system:serviceaccount:xoar-system:xoar-fleet";
    let refusal = |command: &str| {
        rig.plane.kubectl(&format!("{account} {command}"), &json!(null)).unwrap_err()
    };
    let run = "run pod --dry-run=server --image busybox --namespace blue";
    assert!(refusal(run).contains("only the fleet's own"));
    assert!(refusal(&format!("{run} --labels fleet.xoar/guest=x")).contains("placeholders"));
    assert!(refusal("get secret any --namespace kube-system").contains("Forbidden"));
}
