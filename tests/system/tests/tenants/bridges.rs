//! Only the host's Toolstack adds bridges, and a tenant gets only those that it is given.

use crate::Tenant;

#[test]
fn a_tenant_reaches_no_bridge_or_vlan_that_it_was_not_given() {
    let (a, b) = Tenant::both();
    let names = |tenant: &Tenant| {
        let all = tenant.json(&["bridge", "list"]);
        let added = all.as_array().unwrap().iter().filter(|bridge| bridge["added"] == true);
        Vec::from_iter(added.map(|bridge| bridge["name"].as_str().unwrap().to_owned()))
    };
    // B has this NetBack to itself, and A cannot write to its home.
    let own = "bridge add name=storage backend=netback-b vlan=30";
    assert!(b.run(own).fails().contains("only the host's Toolstack may add a bridge"));
    assert!(a.run(own).fails().contains("not delegated to a Toolstack `toolstack-a`"));
    a.run(&format!("{own} toolstacks=toolstack-b")).ok();
    a.run("bridge add name=inner backend=netback-x").ok();
    assert_eq!(
        (names(&a), names(&b)),
        (vec!["storage".into(), "inner".into()], vec!["storage".into()])
    );

    let create = |tenant: &Tenant, vif: &str| tenant.tiny_guest("probe").vif(vif).create(&["-p"]);
    assert!(create(&b, "bridge=inner").fails().contains("there is no bridge `inner`"));
    assert!(create(&a, "bridge=storage").fails().contains("there is no bridge `storage`"));
    create(&b, "bridge=storage").ok();
    assert!(b.run("bridge remove storage").fails().contains("only the host's Toolstack"));
    assert!(a.run("bridge remove storage").fails().contains("a vif is on it"));

    // The second of these is a change of group, which empties the NetBack's home and its box.
    let before = a.restarts("netback-x");
    for group in ["one", "two"] {
        create(&a, &format!("bridge=inner,constraint_group={group}")).ok();
        a.run("destroy probe").ok();
    }
    assert!(a.restarts("netback-x") > before);

    b.run("destroy probe").ok();
    for name in ["storage", "inner"] {
        a.run(&format!("bridge remove {name}")).ok();
    }
    assert!(names(&a).is_empty());
}
