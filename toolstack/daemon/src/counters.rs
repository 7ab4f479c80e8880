//! Asks the backends what they have counted for this Toolstack's guests. A backend is trusted with
//! the numbers of the devices that it serves, and what it says of any other is ignored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use backend::{DeviceId, Question, Report};
use vm_settings::network::column;
use xen_abi::{DomId, sys};
use xoar_api::{GuestCounters, Totals};
use xoar_guests::device::{Bus, Device};
use xoar_guests::sync::Monitor;
use xoar_guests::{Frontends, Guests};

use crate::error::Result;
use crate::vm::Vm;

/// How long the backends have to answer. One that is restarting keeps its last numbers.
const PATIENCE: Duration = Duration::from_secs(3);

/// One device of one guest.
pub struct Counted {
    pub guest: String,
    pub serial: u64,
    pub device: Device,
    /// The numbers of the guest's frontend, and of its QemuVM's. Either may be empty.
    frontends: [Vec<u64>; 2],
}

impl Counted {
    pub fn sum(&self, column: usize) -> u64 {
        let counts = self.frontends.iter().filter_map(|counts| counts.get(column));
        counts.fold(0, |sum, count| sum.saturating_add(*count))
    }

    /// Both frontends of a disk have the same volume, so its gauges do not add up.
    pub fn gauge(&self, column: usize) -> u64 {
        self.frontends.iter().filter_map(|counts| counts.get(column).copied()).max().unwrap_or(0)
    }
}

#[derive(Default)]
struct Reports {
    /// By backend.
    latest: BTreeMap<DomId, Report>,
    asked_at: Option<Instant>,
}

pub struct DeviceCounters {
    vm: Arc<Vm>,
    guests: Arc<Guests>,
    /// Is locked while the backends are asked.
    reports: Monitor<Reports>,
}

impl DeviceCounters {
    pub fn new(vm: &Arc<Vm>, guests: &Arc<Guests>) -> Self {
        Self { vm: vm.clone(), guests: guests.clone(), reports: Monitor::default() }
    }

    /// Returns the devices that their backends know.
    pub fn read(&self) -> Result<Vec<Counted>> {
        let (arrived, devices) = (Instant::now(), self.guests.frontends());
        let mut reports = self.reports.lock();
        // Callers that have queued up behind one round of questions share the next.
        if reports.asked_at.is_none_or(|time| time < arrived) && !self.vm.is_store_held()? {
            reports.asked_at = Some(Instant::now());
            let backends = BTreeSet::from_iter(devices.iter().map(|it| it.backend));
            reports.latest.retain(|backend, _| backends.contains(backend));
            reports.latest.extend(self.ask(&backends)?);
        }
        let count = |Frontends { guest, domain, device, backend, emulated }| {
            let report = reports.latest.get(&backend)?;
            let frontends = [Some((domain.id, device.devid)), emulated].map(|frontend| {
                let counts =
                    frontend.and_then(|(domid, number)| report.get(&DeviceId { domid, number }));
                counts.cloned().unwrap_or_default()
            });
            let is_known = frontends.iter().any(|counts| !counts.is_empty());
            is_known.then_some(Counted { guest, serial: domain.serial, device, frontends })
        };
        Ok(devices.into_iter().filter_map(count).collect())
    }

    fn ask(&self, backends: &BTreeSet<DomId>) -> Result<Vec<(DomId, Report)>> {
        let (store, mut questions) = (&mut self.vm.store().connect()?, Vec::new());
        for &backend in backends {
            if !self.vm.xen().info(backend)?.is(sys::XOAR_STATE_held) {
                questions.push((backend, Question::ask(store, backend, self.vm.id())?));
            }
        }
        let (deadline, mut reports) = (Instant::now() + PATIENCE, Vec::new());
        for (backend, question) in questions {
            let patience = deadline.saturating_duration_since(Instant::now());
            let report = self.vm.store().wait_for(&question.node(), patience, |store| {
                // A backend that garbles its report has given none.
                Ok(question.answer(store).unwrap_or_default())
            })?;
            question.withdraw(store)?;
            reports.extend(report.map(|report| (backend, report)));
        }
        Ok(reports)
    }

    /// Adds up each guest's devices.
    pub fn by_guest(&self) -> Result<Vec<GuestCounters>> {
        let mut guests = BTreeMap::new();
        for counted in self.read()? {
            let (name, serial, totals) = (counted.guest.clone(), counted.serial, Totals::default());
            let it =
                &mut guests.entry(serial).or_insert(GuestCounters { name, serial, totals }).totals;
            let fields: &mut [_] = match counted.device.bus() {
                Bus::Vif => &mut [
                    (column::SENT_BYTES, &mut it.transmit_bytes),
                    (column::SENT_PACKETS, &mut it.transmit_packets),
                    (column::SENT_DROPS, &mut it.transmit_drops),
                    (column::RECEIVED_BYTES, &mut it.receive_bytes),
                    (column::RECEIVED_PACKETS, &mut it.receive_packets),
                    (column::RECEIVED_DROPS, &mut it.receive_drops),
                ],
                Bus::Vbd => &mut [
                    (0, &mut it.read_bytes),
                    (1, &mut it.written_bytes),
                    (2, &mut it.reads),
                    (3, &mut it.writes),
                ],
            };
            for (column, total) in fields {
                **total = total.saturating_add(counted.sum(*column));
            }
        }
        Ok(guests.into_values().collect())
    }
}
