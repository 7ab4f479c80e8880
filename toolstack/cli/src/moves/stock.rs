//! Turns the config that stock `xl save` puts in a file, which is libxl's JSON, into ours.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xoar_api::{Layout, SavedGuest};
use xoar_config::{quoted, quoted_list};

/// libxl gives a guest this much beside its `memory`, and puts its rings and ACPI tables there.
const SLACK_MIB: u32 = 1;

pub fn convert(text: &str, is_json: bool) -> Result<String> {
    ensure!(
        is_json,
        "its config is not libxl's JSON; save the guest with the xl of Xen 4.10 or later"
    );
    let json: Value = serde_json::from_str(text).context("its config is damaged")?;
    let (info, build) = (&json["c_info"], &json["b_info"]);
    let is_shim = build["type.pvh"]["pvshim"] == "True";
    match info["type"].as_str() {
        Some("pvh") => {}
        Some("hvm") => Err(xl_stream::Error::Hvm)?,
        _ => Err(xl_stream::Error::ClassicPv)?,
    }
    let mib =
        |key: &str| build[key].as_u64().and_then(|kib| u32::try_from(kib.div_ceil(1024)).ok());
    let seen_mib = mib("max_memkb").context("its config has no memory")?;
    let most = build["max_vcpus"].as_u64().unwrap_or(1);
    let mut lines = vec![
        format!("type = {}", quoted(if is_shim { "pv" } else { "pvh" })),
        format!("memory = {}\nmaxmem = {seen_mib}", mib("target_memkb").unwrap_or(seen_mib)),
        format!("vcpus = {}", build["avail_vcpus"].as_array().map_or(most, |it| it.len() as u64)),
        format!("maxvcpus = {most}"),
    ];
    let texts = [
        (info, "name"),
        (info, "uuid"),
        (build, "kernel"),
        (build, "ramdisk"),
        (build, "cmdline"),
        (build, "bootloader"),
    ];
    for (object, key) in texts {
        lines.extend(object[key].as_str().map(|text| format!("{key} = {}", quoted(text))));
    }
    for key in ["on_poweroff", "on_reboot", "on_watchdog", "on_crash"] {
        // libxl leaves out a setting that is `destroy`.
        let action = json[key]
            .as_str()
            .unwrap_or("destroy")
            .replace('_', "-")
            .replace("restart-rename", "rename-restart");
        lines.push(format!("{key} = {}", quoted(&action)));
    }
    let list = |key: &str| json[key].as_array().into_iter().flatten();
    let pairs = |object: &Value, keys: &[(&str, &str)]| {
        let pair =
            |(ours, theirs): &(&str, &str)| Some(format!("{ours}={}", object[theirs].as_str()?));
        Vec::from_iter(keys.iter().filter_map(pair)).join(",")
    };
    let disk = |disk: &Value| {
        let access = if disk["readwrite"] == 1 { "rw" } else { "ro" };
        let cdrom = if disk["is_cdrom"] == 1 { "devtype=cdrom," } else { "" };
        format!(
            "access={access},{cdrom}{}",
            pairs(disk, &[("vdev", "vdev"), ("target", "pdev_path")])
        )
    };
    let vif = |vif: &Value| pairs(vif, &[("mac", "mac"), ("bridge", "bridge"), ("ip", "ip")]);
    lines.push(format!("disk = {}", quoted_list(&Vec::from_iter(list("disks").map(disk)))));
    lines.push(format!("vif = {}", quoted_list(&Vec::from_iter(list("nics").map(vif)))));

    let vifs = list("nics").map(|vif| vif["devid"].as_u64().unwrap_or(0) as u32).collect();
    let saved = SavedGuest {
        layout: Layout { extra_mib: SLACK_MIB, seen_mib, vifs, ..Layout::default() },
        disks: Vec::new(),
    };
    Ok(saved.before(&(lines.join("\n") + "\n")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pvh_guest_keeps_its_devices_and_other_kinds_are_refused() {
        let guest = |kind: &str| {
            let config = json!({
                "c_info": { "type": kind, "name": "web" },
                "b_info": { "max_vcpus": 2, "avail_vcpus": [0], "max_memkb": 524_288,
                            "target_memkb": 262_144, "kernel": "/boot/vmlinuz" },
                "disks": [{ "pdev_path": "/dev/vg/root", "vdev": "xvda", "readwrite": 1 }],
                "nics": [{ "devid": 1, "mac": "00:16:3e:01:02:03", "bridge": "xenbr0" }],
            });
            convert(&config.to_string(), true)
        };
        let text = guest("pvh").unwrap();
        let layout = Layout { extra_mib: 1, seen_mib: 512, vifs: vec![1], ..Layout::default() };
        assert_eq!(SavedGuest::of(&text).unwrap().layout, layout);
        let source = xoar_config::Source::new("saved", &text);
        let read = xoar_config::Guest::parse(&source, &[]).unwrap().value;
        assert_eq!((&*read.name, read.memory_mib, read.vcpus), ("web", Some(256), Some(1)));
        assert_eq!((read.disks.len(), read.vifs.len()), (1, 1));
        assert!(guest("hvm").is_err() && guest("pv").is_err());
    }
}
