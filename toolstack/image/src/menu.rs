//! The boot medium's menu, which chooses between the host's updates and the medium's own image.

use host_plan::Key;
use host_update::{Image, START_SCRIPT, medium};
use xoar_config::Host;

use crate::start::{FIND_PRODUCT, LAB_PRODUCT};

/// UEFI firmware copies the menu to the serial line by itself, if it is set to.
const SERIAL_MENU: &str = r#"if [ "$grub_platform" = pc ]; then
	if serial --unit=0 --speed=115200; then
		terminal_input --append serial
		terminal_output --append serial
	fi
fi"#;

pub struct Menu<'a> {
    pub host: &'a Host,
    pub image: &'a Image,
    /// Opens the boot archive of this image and of every update.
    pub key: &'a Key,
}

impl Menu<'_> {
    pub fn for_the_lab(&self) -> String {
        self.variables() + &self.lab_entry()
    }

    /// The lab's machine picks its own entry at once, and no other is offered it.
    pub fn for_any_machine(&self) -> String {
        let entries = [
            entry(&format!("'Xoar: {}'", self.host.name), true, ""),
            entry("'Hardware report' --hotkey=r", false, host_plan::REPORT),
            entry("'The image on this medium, without updates' --hotkey=m", false, ""),
        ];
        format!(
            "{}{FIND_PRODUCT}\n\
             if [ \"$product\" = {LAB_PRODUCT} ]; then\n{}else\n\
             {SERIAL_MENU}\nset timeout=3\n{}fi\n",
            self.variables(),
            self.lab_entry(),
            entries.concat(),
        )
    }

    fn variables(&self) -> String {
        let key = hex::encode(self.key);
        medium::variables(&self.host.name, self.image) + &format!("set xoar_key={key}\n")
    }

    fn lab_entry(&self) -> String {
        let heading = format!("'Xoar: {} in the lab'", self.host.name);
        format!("set timeout=0\n{}", entry(&heading, true, ""))
    }
}

/// `task` is for the Bootstrapper's command line.
fn entry(heading: &str, tries_updates: bool, task: &str) -> String {
    let updates = if tries_updates { format!("\tsource {}\n", medium::SCRIPT) } else { "".into() };
    format!(
        "menuentry {heading} {{\n\
         \tset xoar_task={task}\n\
         {updates}\
         \tset xoar_files=/boot\n\
         \tsource /boot/{START_SCRIPT}\n\
         }}\n"
    )
}
