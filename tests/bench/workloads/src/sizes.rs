//! How much each workload does.

pub struct Sizes {
    pub guest_mib: u32,
    pub guest_vcpus: u32,
    /// Whether the guest waits for its console to fall quiet before it starts to time a command.
    pub settles: bool,
    /// Files, transactions and subdirectories.
    pub postmark: &'static [(u32, u32, u32)],
    /// In MiB. The first gives the row its figure.
    pub downloads: &'static [u32],
    pub requests: u32,
    /// The most that are compiled, of the objects on the guest's disk.
    pub objects: usize,
    pub store_reads: u32,
    /// How often each kind of guest is created in a run.
    pub creates: usize,
    /// The guests that share the host at the end of `create-100th`.
    pub crowd: usize,
    /// How often its first and its last guest are created.
    pub small_creates: usize,
}

impl Sizes {
    /// Enough to show that a workload works, or to count what it makes Xen do.
    pub const SHORT: Self = Self {
        guest_mib: 512,
        guest_vcpus: 1,
        settles: true,
        postmark: &[(200, 500, 10)],
        downloads: &[4],
        requests: 50,
        objects: 1,
        store_reads: 100,
        creates: 2,
        crowd: 3,
        small_creates: 3,
    };

    /// A few seconds each in the emulator.
    pub const DEFAULT: Self = Self {
        postmark: &[(100, 1250, 0), (500, 1250, 0), (500, 2500, 0), (500, 2500, 100)],
        downloads: &[20],
        requests: 400,
        objects: 2,
        store_reads: 300,
        creates: 3,
        crowd: 100,
        small_creates: 41,
        ..Self::SHORT
    };

    /// Small, but enough for a cost in instructions to repeat. A wait would only add to that cost.
    pub const COST: Self = Self {
        postmark: &[(200, 1000, 10)],
        downloads: &[8],
        requests: 300,
        // With one, nearly all the work is to read the compiler, which varies by 5%.
        objects: 2,
        settles: false,
        ..Self::SHORT
    };

    pub const PAPER: Self = Self {
        guest_mib: 1024,
        guest_vcpus: 2,
        postmark: &[
            (1000, 50_000, 0),
            (20_000, 50_000, 0),
            (20_000, 100_000, 0),
            (20_000, 100_000, 100),
        ],
        downloads: &[2048, 512],
        requests: 100_000,
        objects: usize::MAX,
        store_reads: 10_000,
        creates: 11,
        ..Self::DEFAULT
    };
}
