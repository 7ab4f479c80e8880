//! Measures a host's work in instructions, which repeat where times do not. The host must have been
//! booted with [`crate::HostBuilder::counting_instructions`].

use crate::Xoar;

impl Xoar {
    /// The instructions that the whole host has executed since it was powered on. QEMU answers, so
    /// asking costs the host none.
    #[track_caller]
    pub fn instructions(&self) -> u64 {
        let count = self.lab().monitor().and_then(|mut qemu| qemu.instructions());
        count.expect("counting instructions")
    }

    /// The instructions that the whole host executes while `work` runs.
    #[track_caller]
    pub fn instructions_of(&self, work: impl FnOnce()) -> u64 {
        let before = self.instructions();
        work();
        self.instructions() - before
    }
}
