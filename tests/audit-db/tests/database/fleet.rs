//! Questions by Kubernetes namespace and Guest.

use audit_db::query::{Analyst, Window};

use crate::history::Boot;
use crate::moves::{migrate, ship};
use crate::queries::rows;

#[test]
fn the_log_answers_by_namespace_and_guest_across_hosts() {
    let (mut alpha, mut beta) = (Boot::new(1, 0), Boot::new(2, 0));
    let web = alpha.at(1).online_guest("blue_web_0000000a", 7);
    alpha.at(2).online_guest("red_web_0000000b", 8);
    alpha.at(3).online_guest("blue_by-hand", 9);
    let moved = migrate(&mut alpha, &mut beta, &web, 4, 0x01);
    beta.at(6).add("destroy", Some(&moved), None);
    beta.at(7).online_guest("blue_web_0000000c", 10);
    let log = ship(&alpha, &beta);
    let database = log.analyst();
    let analyst = Analyst::new(&database, "UTC", None).unwrap();

    let exposed = |namespace| analyst.fleet_exposed("netback", namespace, Window::ALWAYS, false);
    let report = exposed(None).unwrap();
    let names =
        report.rows.iter().map(|it| format!("{}/{}", it.text("namespace"), it.text("name")));
    let expected = ["blue/web", "red/web", "/blue_by-hand", "blue/web", "blue/web"];
    assert_eq!(Vec::from_iter(names), expected);
    assert!(analyst.html(&report).unwrap().contains("red_web_0000000b"));
    let blue = ["alpha 0000000a", "beta 0000000a", "beta 0000000c"];
    assert_eq!(rows(exposed(Some("blue")), "host uid"), blue);

    let lives = |name| analyst.fleet_lineage("blue", name, Window::ALWAYS);
    assert_eq!(rows(lives("web"), "host uid"), blue);
    let services = analyst.fleet_exposure_of("blue", "web", Window::ALWAYS, false);
    let services = rows(services, "service host uid");
    assert_eq!(Vec::from_iter(services.iter().filter_map(|it| it.strip_prefix("netback "))), blue);

    let refusal = exposed(Some("bleu")).err().unwrap().to_string();
    assert!(refusal.contains("no namespace \"bleu\"; it has blue, red"), "{refusal}");
    let refusal = lives("wbe").err().unwrap().to_string();
    assert!(refusal.contains("no Guest \"blue/wbe\"; it has web"), "{refusal}");
}
