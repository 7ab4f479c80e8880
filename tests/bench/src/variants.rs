//! Writes the folder of a host whose driver VMs differ only in their restart policies.

use std::path::PathBuf;

use system_harness::{Host, repository};
use xen_abi::Class;

use crate::hosts::HOST;

pub struct HostFolder(PathBuf);

impl HostFolder {
    pub fn new() -> Self {
        Self(Host::fresh_home())
    }

    /// Adds a NetBack or a BlkBack with a device of its own.
    pub fn add_driver(&self, name: &str, class: Class, policy: &str) {
        let (image, device) =
            (class.name(), if class == Class::NetBack { "network" } else { "storage" });
        let block = format!(
            "assign_pci_class('{device}')\nallow_delegation('toolstack')\nrestart_policy [{policy}]"
        );
        let head = format!("name = '{name}'\nimage = '{image}'\nmemory = 48");
        self.write(name, format!("{head}\nserviceVM {{\n{block}\n}}\n"));
    }

    /// Gives the default host's NetBack other settings and another policy, and leaves it its NIC VM.
    pub fn change_netback(&self, settings: &str, policy: &str) {
        let block = "assign_pci_class('network')\nallow_delegation('toolstack')\nnic_vm [event]";
        self.write(
            "netback",
            format!("{settings}\nserviceVM {{\n{block}\nrestart_policy [{policy}]\n}}\n"),
        );
    }

    /// Takes the other VMs from the default host, and adds `settings` to its own.
    pub fn finish(self, settings: &str) -> PathBuf {
        self.write("host", format!("base = {:?}\n{settings}\n", repository(HOST)));
        self.0
    }

    fn write(&self, name: &str, text: String) {
        std::fs::write(self.0.join(format!("{name}.cfg")), text).expect("writing a host's file");
    }
}
