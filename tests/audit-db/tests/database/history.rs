//! Writes the records that Xen would, at chosen times.

use audit_db::{Kind, Party, Record};
use xen_abi::Class;

/// 2025-03-01T00:00:00Z. Times in the tests are whole hours from then.
const EPOCH: u64 = 1_740_787_200;

pub fn time(hour: u64) -> String {
    format!("2025-03-{:02}T{:02}:00:00+00:00", 1 + hour / 24, hour % 24)
}

/// The hash of the keys to which every move is encrypted.
const RECIPIENTS: [u8; 32] = [0xee; 32];

/// A move that has begun on one host.
pub struct Move {
    mover: Party,
    vm: Party,
    detail: String,
}

pub struct Boot {
    pub records: Vec<Record>,
    /// The true hour of each record.
    pub hours: Vec<u64>,
    id: u8,
    hour: u64,
    /// How many seconds the host's clock is ahead.
    error: i64,
    serials: u64,
    pub builder: Party,
    pub state: Party,
    pub netback: Party,
    pub toolstack: Party,
}

impl Boot {
    /// A host with its service VMs, all at version 1.0.
    pub fn new(id: u8, hour: u64) -> Self {
        Self::with_clock(id, hour, 0)
    }

    /// The same, with a clock that is `error` seconds ahead.
    pub fn with_clock(id: u8, hour: u64, error: i64) -> Self {
        let vm = |serial, class: Class| Party {
            serial,
            domid: serial as u16,
            class: class as u8,
            name: class.name().into(),
        };
        let (builder, logic, state) =
            (vm(1, Class::Builder), vm(2, Class::XenstoreLogic), vm(3, Class::XenstoreState));
        let (netback, toolstack) = (vm(4, Class::NetBack), vm(5, Class::Toolstack));
        let services = [&builder, &logic, &state, &netback, &toolstack].map(Party::clone);
        let mut boot = Self {
            records: Vec::new(),
            hours: Vec::new(),
            id,
            hour,
            error,
            serials: 5,
            builder,
            state,
            netback,
            toolstack,
        };
        boot.add("boot", None, None).detail = "4.17.5".into();
        for service in &services {
            let record = boot.add("create", Some(service), None);
            (record.detail, record.image_hash) = ("1.0".into(), [service.class; 32]);
            boot.add("unpause", Some(service), None);
        }
        for (client, service) in [(2, 1), (3, 2), (4, 0), (4, 2), (4, 3)] {
            boot.add("link", Some(&services[client]), Some(&services[service]));
        }
        boot
    }

    pub fn at(&mut self, hour: u64) -> &mut Self {
        self.hour = hour;
        self
    }

    /// Sets the host's clock to be `error` seconds ahead.
    pub fn set_clock(&mut self, error: i64) -> &mut Self {
        let step = error - std::mem::replace(&mut self.error, error);
        self.add("clock", None, None).detail = format!("{step:+}.000s");
        self
    }

    pub fn add(
        &mut self,
        kind: &str,
        subject: Option<&Party>,
        object: Option<&Party>,
    ) -> &mut Record {
        self.hours.push(self.hour);
        self.records.push_mut(Record {
            boot: [self.id; 16],
            sequence: self.records.len() as u64 + 1,
            time_ns: (EPOCH + self.hour * 3600).saturating_add_signed(self.error) * 1_000_000_000,
            kind: Kind::from_name(kind).unwrap(),
            count: 1,
            actor: None,
            subject: subject.cloned(),
            object: object.cloned(),
            image_hash: [0; 32],
            detail: String::new(),
        })
    }

    /// Creates a VM of the Toolstack's, which does not run yet.
    pub fn create(&mut self, name: &str, domid: u16, class: Class) -> Party {
        self.serials += 1;
        let vm = Party { serial: self.serials, domid, class: class as u8, name: name.into() };
        let (builder, state, toolstack) =
            (self.builder.clone(), self.state.clone(), self.toolstack.clone());
        let record = self.add("create", Some(&vm), Some(&toolstack));
        record.actor = Some(builder);
        if class != Class::Guest {
            (record.detail, record.image_hash) = ("1.0".into(), [vm.class; 32]);
        }
        self.add("link", Some(&vm), Some(&state));
        vm
    }

    pub fn unpause(&mut self, vm: &Party) {
        self.add("unpause", Some(vm), None).actor = Some(self.toolstack.clone());
    }

    /// Builds a guest and starts it, with no network.
    pub fn guest(&mut self, name: &str, domid: u16) -> Party {
        let guest = self.create(name, domid, Class::Guest);
        self.unpause(&guest);
        guest
    }

    /// Starts a Mover of `class` for `vm`. Each byte of the move's id is `id`.
    pub fn begin_move(&mut self, class: Class, vm: &Party, purpose: &str, id: u8) -> Move {
        let mover = self.create(&format!("mover-{}", self.serials + 1), 99, class);
        self.add("link", Some(vm), Some(&mover));
        self.unpause(&mover);
        let detail = format!("{purpose} {}", format!("{id:02x}").repeat(16));
        let kind = if class == Class::MoverIn { "move_in" } else { "move_out" };
        let record = self.add(kind, Some(vm), Some(&self.toolstack.clone()));
        (record.actor, record.detail) = (Some(mover.clone()), detail.clone());
        record.image_hash = RECIPIENTS;
        Move { mover, vm: vm.clone(), detail }
    }

    /// Each byte of the hash at its end is `hash`.
    pub fn end_move(&mut self, Move { mover, vm, detail }: Move, outcome: &str, hash: u8) {
        let toolstack = self.toolstack.clone();
        let record = self.add("move_end", Some(&vm), Some(&toolstack));
        (record.actor, record.detail) = (Some(mover.clone()), format!("{detail} {outcome}"));
        record.image_hash = [hash; 32];
        self.add("unlink", Some(&vm), Some(&mover));
        self.add("destroy", Some(&mover), Some(&toolstack));
    }

    pub fn online_guest(&mut self, name: &str, domid: u16) -> Party {
        let guest = self.guest(name, domid);
        self.network("link", &guest);
        guest
    }

    pub fn network(&mut self, kind: &str, guest: &Party) {
        self.add(kind, Some(guest), Some(&self.netback.clone()));
    }

    pub fn upgrade_netback(&mut self, version: &str, hash: u8) {
        let record = self.add("upgrade", Some(&self.netback.clone()), None);
        (record.detail, record.image_hash) = (version.into(), [hash; 32]);
    }
}
