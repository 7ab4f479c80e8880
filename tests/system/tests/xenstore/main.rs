//! XenStore as it ships, on the default host: its protocol, its rollbacks, and hostile guests.

mod differential;
mod hostile;
mod linux;
mod oracle;

use system_harness::{Host, Shared, StoreProbe, part};

static HOST: Shared = Shared::new(|| {
    let tools = ["chmod", "exists", "list", "ls", "read", "rm", "watch", "write"];
    let tools = tools.map(|tool| format!("/usr/bin/xenstore-{tool}").into());
    let more = [part("xenstored/test-xenstore"), "/lib/x86_64-linux-gnu/libgcc_s.so.1".into()];
    let tools = [&tools[..], &more].concat();
    Host::lab("configs/hosts/public-cloud")
        .volume(StoreProbe::VOLUME, part("bin/xenstore-probe"))
        .initrd_volume("xenstore-tools", &tools)
        .ext4_volume("data", 16)
        .boot()
});
