//! Drives a guest that runs `xenstore-probe`, whose source lists the commands.
#![allow(dead_code, reason = "each test program uses a part")]

use system_tests::{Guest, GuestBuilder};

pub const VOLUME: &str = "xenstore-probe";

pub struct Probe {
    pub guest: Guest,
    pub id: u16,
}

impl Probe {
    #[track_caller]
    pub fn start(builder: GuestBuilder) -> Self {
        let builder = builder.set(&format!("kernel='{VOLUME}'")).set("ramdisk=''").set("memory=8");
        builder.create(&[]).ok();
        let guest = builder.connect();
        let mut probe = Self { id: guest.domid(), guest };
        probe.answer();
        probe
    }

    #[track_caller]
    pub fn answer(&mut self) -> String {
        self.guest.expect("done\r\n").trim_end_matches('\n').to_owned()
    }

    #[track_caller]
    pub fn run(&mut self, line: &str) -> String {
        self.guest.type_line(line);
        self.answer()
    }

    /// Starts `flood` or `deaf`, which the next line ends.
    #[track_caller]
    pub fn begin(&mut self, flood: &str) {
        self.guest.type_line(flood);
        self.guest.expect("flooding\r\n");
    }
}
