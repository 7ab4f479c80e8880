//! `/init` of a NIC VM.

use vm_settings::Settings;

fn main() {
    linux_agent::run(|settings: Settings<vm_settings::Nic>| nic::serve(settings.service))
}
