//! What an API client sends: a request line, and JSON bodies.

use std::fmt::Debug;

use serde::{Serialize, de::DeserializeOwned};
use xoar_api::{Attach, CloneVolume, CreateGuest, CreateVolume, Power, ResizeVolume, Route};
use xoar_config::{Disk, Guest, Source, Vif};

/// The client's line for a route means that route again.
pub fn route(line: &[u8]) {
    let line = String::from_utf8_lossy(line);
    let (method, target) = line.split_once(' ').unwrap_or_default();
    if let Ok(route) = Route::parse(method, target) {
        let (again, target) = route.request_line();
        assert!(again == method && target.bytes().all(|byte| byte.is_ascii_graphic()));
        assert_eq!(Route::parse(method, &target), Ok(route));
    }
}

pub fn route_seeds() -> Vec<Vec<u8>> {
    let lines = [
        "GET /v1/guests/a%20b/console?serial=3&offset=10&wait_ms=5&type=pv",
        "GET /v1/store?path=%2Flocal",
        "DELETE /v1/guests/7/vifs/00:16:3e:00:00:01",
        "POST /v1/services/netback/restart",
        "POST /v1/volumes/data/resize?backend=blkback",
        "POST /v1/host/power",
    ];
    lines.map(Into::into).into()
}

/// Each body that is accepted means the same when it is written again, and the text in it is read
/// as the Toolstack reads it.
pub fn body(input: &[u8]) {
    fn read<T: DeserializeOwned + Serialize + PartialEq + Debug>(input: &[u8]) -> Option<T> {
        let value: T = serde_json::from_slice(input).ok()?;
        assert_eq!(
            serde_json::from_value::<T>(serde_json::to_value(&value).unwrap()).unwrap(),
            value
        );
        Some(value)
    }
    if let Some(CreateGuest { config, overrides, .. }) = read(input)
        && let Ok(guest) = Guest::parse(&Source::new("config", &config), &overrides)
        && guest.value.runnable().is_ok()
    {
        assert!(guest.value.memory() > 0 && guest.value.vcpu_count() > 0);
    }
    if let Some(Attach { spec, .. }) = read(input) {
        let _ = spec.parse::<Vif>().map(|vif| vif.runnable());
        let _ = spec.parse::<Disk>().map(|disk| (disk.number(), disk.runnable()));
    }
    read::<CreateVolume>(input);
    read::<ResizeVolume>(input);
    read::<CloneVolume>(input);
    read::<Power>(input);
}

pub fn body_seeds() -> Vec<Vec<u8>> {
    let bodies = [
        r#"{"config":"name='a'\nkernel='k'\nmemory=64\nvif=['']","overrides":["vcpus=2"],"paused":true}"#,
        r#"{"spec":"bridge=xenbr0,mac=00:16:3e:00:00:01,ip=10.0.0.1,rate=10Mb/s"}"#,
        r#"{"spec":"format=raw,vdev=xvdb1,access=ro,target=data"}"#,
        r#"{"name":"data","size_bytes":1048576}"#,
        r#"{"action":"reboot","grace_ms":1000}"#,
    ];
    bodies.map(Into::into).into()
}
