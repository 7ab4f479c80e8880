//! Drives a guest that runs `xenstore-probe`, whose source lists the commands.

use crate::{Guest, GuestBuilder};

pub struct StoreProbe {
    pub guest: Guest,
    pub id: u16,
}

impl StoreProbe {
    /// The volume that the host must have it in.
    pub const VOLUME: &str = "xenstore-probe";

    #[track_caller]
    pub fn start(builder: GuestBuilder) -> Self {
        let builder =
            builder.set(&format!("kernel='{}'", Self::VOLUME)).set("ramdisk=''").set("memory=8");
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
