//! Takes each route of the API to the part that serves it. The caller has shown a certificate of
//! this Toolstack's authority, and its input is checked where it is used.

use std::sync::Arc;

use xoar_api::body::{Body, Call, Download, EventStream, Input, Metrics, Reply, Upload};
use xoar_api::*;
use xoar_guests::Guests;
use xoar_transactions::Transactions;

use crate::access::{operators::Operators, revocations::Access};
use crate::audit::log::AuditLog;
use crate::console::{reader::Console, screen::Screens};
use crate::counters::DeviceCounters;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::moves::{cores::KeptCores, parts::Moves};
use crate::network::{bridges::Bridges, uplinks};
use crate::services::{control, logs, privileges, status, upgrade::Upgrader};
use crate::storage::{disks::Disks, parts::Storage, pools::Pools, waiting::Waiting};
use crate::stored::{configs::StoredConfigs, spares::Spares, starter::Starter, starter::shown_to};
use crate::updates::images::Images;
use crate::vm::Vm;
use crate::{host, metrics, power, xenstore};

/// The parts that the routes lead to. It has no state of its own, and only the server gets it.
pub struct Routes {
    pub vm: Arc<Vm>,
    pub access: Arc<Access>,
    pub operators: Operators,
    pub events: Arc<Events>,
    pub guests: Arc<Guests>,
    pub configs: Arc<StoredConfigs>,
    pub starter: Arc<Starter>,
    pub spares: Arc<Spares>,
    pub console: Arc<Console>,
    pub screens: Arc<Screens>,
    pub storage: Storage,
    pub moves: Arc<Moves>,
    pub transactions: Arc<Transactions>,
    pub cores: Arc<KeptCores>,
    pub pools: Arc<Pools>,
    pub waiting: Arc<Waiting>,
    pub disks: Arc<Disks>,
    pub bridges: Arc<Bridges>,
    pub counters: Arc<DeviceCounters>,
    pub upgrader: Upgrader,
    pub audit: Arc<AuditLog>,
    pub power: Arc<power::Power>,
    pub images: Arc<Images>,
}

impl api_server::Service for Routes {
    fn admit(&self, caller: &Caller) -> std::result::Result<Option<String>, xoar_api::Error> {
        Ok(self.access.admit(caller)?)
    }

    fn handle(
        &self,
        call: &mut Call,
        route: Route,
        body: Body,
    ) -> std::result::Result<Reply, xoar_api::Error> {
        self.access.authorize(&call.caller, &route)?;
        let (method, target) = route.request_line();
        let is_typing = matches!(route, Route::WriteConsole(..) | Route::WriteScreen(..));
        let reply = route.serve(self, call, body)?;
        if method != "GET" && !is_typing {
            let line = format_args!("{method} {target}");
            self.events.announce(EventKind::Request, line, &call.caller.key_id);
        }
        Ok(reply)
    }
}

impl Handlers for Routes {
    type Error = Error;

    fn host(&self, _: &mut Call) -> Result<HostInfo> {
        let image = Some(self.images.running());
        Ok(HostInfo { image, ..host::info(&self.vm, self.audit.status())? })
    }

    fn dmesg(&self, _: &mut Call) -> Result<Dmesg> {
        host::dmesg(&self.vm)
    }

    fn power(&self, call: &mut Call, request: Power) -> Result<()> {
        call.afterwards = Some(Box::new(self.power.begin(request)?));
        Ok(())
    }

    fn set_clock(&self, _: &mut Call, clock: Clock) -> Result<()> {
        host::set_clock(&self.vm, clock)
    }

    fn audit_records(&self, _: &mut Call, query: AuditQuery) -> Result<AuditRecords> {
        self.audit.records(query.from)
    }

    fn images(&self, _: &mut Call) -> Result<Vec<HostImage>> {
        self.images.list()
    }

    fn send_update(&self, _: &mut Call, query: UpdateQuery, update: Upload) -> Result<Update> {
        self.images.receive(query, update.0)
    }

    fn confirm_image(&self, _: &mut Call, name: String) -> Result<()> {
        self.images.confirm(&name)
    }

    fn withdraw_image(&self, _: &mut Call, name: String) -> Result<()> {
        self.images.withdraw(&name)
    }

    fn graph(&self, _: &mut Call) -> Result<Graph> {
        host::graph(&self.vm)
    }

    fn store(&self, _: &mut Call, query: StoreQuery) -> Result<Vec<StoreNode>> {
        xenstore::dump(&self.vm, query.path)
    }

    fn store_counters(&self, _: &mut Call) -> Result<StoreCounters> {
        xenstore::counters(&self.vm)
    }

    fn metrics(&self, _: &mut Call) -> Result<Metrics> {
        let host = host::info(&self.vm, self.audit.status())?;
        let (devices, pools) = (self.counters.read()?, self.pools.reachable());
        metrics::render(&self.vm, host, &self.guests.list()?, &devices, &pools).map(Metrics)
    }

    fn events(&self, call: &mut Call, query: EventQuery) -> Result<EventStream> {
        let (access, caller) = (self.access.clone(), call.caller.clone());
        let is_admitted = move || access.admit(&caller).is_ok();
        Ok(EventStream(Box::new(self.events.stream(query, is_admitted))))
    }

    fn openapi(&self, _: &mut Call) -> Result<serde_json::Value> {
        Ok(openapi())
    }

    fn caller(&self, call: &mut Call) -> Result<Caller> {
        Ok(call.caller.clone())
    }

    fn revocations(&self, _: &mut Call) -> Result<Vec<String>> {
        Ok(self.access.list()?.revoked.into_iter().collect())
    }

    fn revoke(&self, call: &mut Call, key_id: String) -> Result<()> {
        self.access.revoke(&call.caller, key_id)
    }

    fn revocation_list(&self, _: &mut Call) -> Result<RevocationList> {
        self.access.list()
    }

    fn merge_revocations(&self, call: &mut Call, list: RevocationList) -> Result<RevocationList> {
        self.access.merge(&call.caller, list)
    }

    fn guests(&self, _: &mut Call) -> Result<Vec<Guest>> {
        Ok(self.guests.list()?.into_iter().map(|guest| self.waiting.mark(guest)).collect())
    }

    fn create_guest(&self, call: &mut Call, request: CreateGuest) -> Result<Created> {
        self.operators.check_config(&call.caller, &request.config, &request.overrides)?;
        self.starter.create(&request)
    }

    fn guest(&self, _: &mut Call, guest: String) -> Result<Guest> {
        Ok(self.waiting.mark(self.guests.describe(&guest)?))
    }

    fn destroy_guest(&self, _: &mut Call, guest: String) -> Result<()> {
        Ok(self.guests.destroy(&guest)?)
    }

    fn guest_action(&self, _: &mut Call, guest: String, action: GuestAction) -> Result<()> {
        Ok(self.guests.act(&guest, action)?)
    }

    fn rename_guest(&self, _: &mut Call, guest: String, request: Rename) -> Result<()> {
        Ok(self.guests.rename(&guest, &request.name)?)
    }

    fn guest_config(&self, call: &mut Call, guest: String) -> Result<DefineGuest> {
        let config = match call.caller.role {
            Role::Admin => self.guests.config(&guest)?,
            _ => self.guests.config_without_secrets(&guest)?,
        };
        Ok(DefineGuest { config, overrides: Vec::new() })
    }

    fn manifests(&self, _: &mut Call, guest: String) -> Result<Vec<Manifest>> {
        Ok(self.guests.manifests(&guest)?)
    }

    fn change_rules(&self, _: &mut Call, guest: String, request: ChangeRules) -> Result<Manifest> {
        Ok(self.guests.change_rules(&guest, &request)?)
    }

    fn network_log(&self, _: &mut Call, guest: String) -> Result<Vec<Traffic>> {
        Ok(self.guests.network_log(&guest)?)
    }

    fn vcpus(&self, _: &mut Call, guest: String) -> Result<Vec<Vcpu>> {
        Ok(self.guests.vcpus(&guest)?)
    }

    fn pin_vcpus(&self, _: &mut Call, guest: String, request: Pin) -> Result<()> {
        Ok(self.guests.pin(&guest, &request)?)
    }

    fn size(&self, _: &mut Call, guest: String) -> Result<Size> {
        Ok(self.guests.size(&guest)?)
    }

    fn set_size(&self, _: &mut Call, guest: String, request: SetSize) -> Result<Size> {
        Ok(self.guests.set_size(&guest, request)?)
    }

    fn schedule(&self, _: &mut Call, guest: String) -> Result<Schedule> {
        Ok(self.guests.schedule(&guest)?)
    }

    fn set_schedule(&self, _: &mut Call, guest: String, request: SetSchedule) -> Result<Schedule> {
        Ok(self.guests.set_schedule(&guest, request)?)
    }

    fn wait_guest(&self, _: &mut Call, guest: String, query: WaitQuery) -> Result<Option<Exit>> {
        Ok(self.guests.wait_for_exit(&guest, query)?)
    }

    fn read_console(
        &self,
        _: &mut Call,
        guest: String,
        query: ConsoleQuery,
    ) -> Result<ConsoleChunk> {
        self.console.read_guest(&self.guests, &guest, query)
    }

    fn write_console(
        &self,
        _: &mut Call,
        guest: String,
        query: InputQuery,
        input: Input,
    ) -> Result<()> {
        self.console.write_guest(&self.guests, &guest, query, &input.0)
    }

    fn open_screen(&self, _: &mut Call, guest: String) -> Result<Viewer> {
        self.screens.open(&self.guests, &guest)
    }

    fn read_screen(&self, _: &mut Call, _: String, query: ScreenQuery) -> Result<ScreenChunk> {
        self.screens.read(query)
    }

    fn write_screen(
        &self,
        _: &mut Call,
        guest: String,
        viewer: Viewer,
        input: Input,
    ) -> Result<()> {
        self.screens.write(&guest, viewer, &input.0)
    }

    fn disks(&self, _: &mut Call, guest: String) -> Result<Vec<Disk>> {
        Ok(self.guests.disks(&guest)?)
    }

    fn attach_disk(&self, _: &mut Call, guest: String, request: Attach) -> Result<Disk> {
        Ok(self.guests.attach_disk(&guest, &request)?)
    }

    fn detach_disk(
        &self,
        _: &mut Call,
        guest: String,
        disk: String,
        query: DetachQuery,
    ) -> Result<()> {
        Ok(self.guests.detach_disk(&guest, &disk, query.force)?)
    }

    fn insert_cd(&self, _: &mut Call, guest: String, disk: String, cd: InsertCd) -> Result<()> {
        Ok(self.guests.change_cd(&guest, &disk, Some(&cd.target))?)
    }

    fn eject_cd(&self, _: &mut Call, guest: String, disk: String) -> Result<()> {
        Ok(self.guests.change_cd(&guest, &disk, None)?)
    }

    fn vifs(&self, _: &mut Call, guest: String) -> Result<Vec<Vif>> {
        Ok(self.guests.vifs(&guest)?)
    }

    fn attach_vif(&self, _: &mut Call, guest: String, request: Attach) -> Result<Vif> {
        Ok(self.guests.attach_vif(&guest, &request)?)
    }

    fn detach_vif(&self, _: &mut Call, guest: String, vif: String) -> Result<()> {
        Ok(self.guests.detach_vif(&guest, &vif)?)
    }

    fn dump_core(&self, _: &mut Call, guest: String) -> Result<Download> {
        self.moves.capture_guest(&guest)
    }

    fn kept_core(&self, _: &mut Call, name: String) -> Result<Download> {
        self.cores.read(&name)
    }

    fn delete_core(&self, _: &mut Call, name: String) -> Result<()> {
        self.cores.delete(&name)
    }

    fn save(&self, _: &mut Call, guest: String) -> Result<Move> {
        self.moves.save(&guest)
    }

    fn restore(&self, _: &mut Call, query: RestoreQuery, saved: Upload) -> Result<Created> {
        self.moves.restore(&query, saved.0.bytes)
    }

    fn migrant(&self, call: &mut Call, guest: String) -> Result<Migrant> {
        let migrant = self.moves.describe(&guest)?;
        self.operators.check_migrant(&call.caller, &migrant).map(|()| migrant)
    }

    fn invite(&self, call: &mut Call, migrant: Migrant) -> Result<Invitation> {
        self.operators.check_migrant(&call.caller, &migrant)?;
        self.moves.invite(migrant, call.caller.role)
    }

    fn migrate(&self, call: &mut Call, guest: String, request: Migrate) -> Result<Move> {
        // The guest departs only if it is as described.
        self.operators.check_migrant(&call.caller, &request.migrant)?;
        self.moves.depart(&guest, request, call.caller.role)
    }

    fn send_round(&self, call: &mut Call, id: String, query: RoundQuery) -> Result<Download> {
        self.moves.send_round(&id, query.last, call.caller.role)
    }

    fn receive_round(&self, call: &mut Call, id: String, round: Upload) -> Result<()> {
        self.moves.receive_round(&id, round.0.bytes, call.caller.role)
    }

    fn move_step(&self, _: &mut Call, id: String, step: MoveStep) -> Result<MoveState> {
        self.moves.step(&id, step)
    }

    fn moves(&self, _: &mut Call) -> Result<Vec<Move>> {
        Ok(self.guests.moves()?)
    }

    fn transactions(&self, call: &mut Call) -> Result<Vec<Transaction>> {
        Ok(self.transactions.list()?.into_iter().map(|it| it.shown_to(call.caller.role)).collect())
    }

    fn transaction(
        &self,
        call: &mut Call,
        guest: String,
        query: TransactionQuery,
    ) -> Result<Transaction> {
        Ok(self.transactions.describe(&guest, &query)?.shown_to(call.caller.role))
    }

    fn transaction_diff(&self, _: &mut Call, guest: String) -> Result<Diff> {
        Ok(self.transactions.diff(&guest)?)
    }

    fn transaction_capture(&self, _: &mut Call, guest: String) -> Result<Download> {
        crate::transactions::capture::read(&self.transactions, &self.storage.catalog, &guest)
    }

    fn end_transaction(
        &self,
        _: &mut Call,
        guest: String,
        verdict: Verdict,
        query: TransactionQuery,
    ) -> Result<Transaction> {
        Ok(self.transactions.end(&guest, verdict, &query)?)
    }

    fn stored_guests(&self, call: &mut Call) -> Result<Vec<StoredGuest>> {
        Ok(self.starter.list()?.into_iter().map(|it| shown_to(call.caller.role, it)).collect())
    }

    fn define_guest(&self, _: &mut Call, request: DefineGuest) -> Result<StoredGuest> {
        self.starter.define(request)
    }

    fn stored_guest(&self, call: &mut Call, name: String) -> Result<StoredGuest> {
        Ok(shown_to(call.caller.role, self.starter.describe(&name)?))
    }

    fn update_guest(&self, _: &mut Call, name: String, request: UpdateGuest) -> Result<Updated> {
        self.starter.update(&name, request)
    }

    fn forget_guest(&self, _: &mut Call, name: String) -> Result<()> {
        self.configs.forget(&name)
    }

    fn start_guest(&self, _: &mut Call, name: String, query: StartQuery) -> Result<Created> {
        self.starter.start(&name, query.paused)
    }

    fn take_spare(&self, _: &mut Call, name: String, request: Take) -> Result<Created> {
        self.spares.take(&name, &request)
    }

    fn spares(&self, _: &mut Call) -> Result<Vec<SparePool>> {
        self.spares.list()
    }

    fn set_autostart(&self, _: &mut Call, name: String, setting: Autostart) -> Result<StoredGuest> {
        self.configs.set_autostart(&name, setting)?;
        self.starter.describe(&name)
    }

    fn volumes(&self, _: &mut Call, query: VolumeQuery) -> Result<Vec<Volume>> {
        self.storage.volumes.list(query.backend.as_deref())
    }

    fn create_volume(&self, call: &mut Call, request: CreateVolume) -> Result<Volume> {
        self.operators.check_volumes(&call.caller, [&request.name])?;
        self.storage.volumes.create(&request)
    }

    fn import_volume(
        &self,
        call: &mut Call,
        name: String,
        query: ImportQuery,
        content: Upload,
    ) -> Result<Volume> {
        self.operators.check_volumes(&call.caller, [&name])?;
        // While the stored guests cannot be read, no operator gets in and none of them starts.
        let origin = match self.operators.wanted_by_applications() {
            Ok(wanted) if wanted.contains(&name) => volumes::Origin::PRIVATE,
            _ => query.path.as_deref().map(volumes::Origin::imported).unwrap_or_default(),
        };
        let Storage { volumes, imports, .. } = &self.storage;
        volumes.introduce(imports.import((&name, origin), &query, content.0)?)
    }

    fn export_volume(&self, call: &mut Call, name: String, query: ExportQuery) -> Result<Download> {
        let check =
            || self.operators.check_volumes(&call.caller, query.since.iter().chain([&name]));
        let download = check().and_then(|()| self.storage.exports.export(&name, &query))?;
        // An administrator may have given the name to a private file meanwhile.
        check().map(|()| download)
    }

    fn clone_volume(
        &self,
        call: &mut Call,
        name: String,
        query: VolumeQuery,
        copy: CloneVolume,
    ) -> Result<Volume> {
        self.operators.check_volumes(&call.caller, [&name, &copy.name])?;
        self.storage.volumes.copy(&name, query.backend.as_deref(), &copy.name, false)
    }

    fn snapshot_volume(
        &self,
        _: &mut Call,
        name: String,
        query: VolumeQuery,
        copy: CloneVolume,
    ) -> Result<Volume> {
        self.storage.volumes.copy(&name, query.backend.as_deref(), &copy.name, true)
    }

    fn revert_volume(
        &self,
        _: &mut Call,
        name: String,
        query: VolumeQuery,
        to: RevertVolume,
    ) -> Result<Volume> {
        self.storage.volumes.revert(&name, query.backend.as_deref(), &to.snapshot)
    }

    fn rename_volume(
        &self,
        _: &mut Call,
        name: String,
        query: VolumeQuery,
        to: RenameVolume,
    ) -> Result<Volume> {
        self.storage.volumes.rename(&name, query.backend.as_deref(), &to)
    }

    fn thin_volume(&self, _: &mut Call, name: String, query: VolumeQuery) -> Result<Volume> {
        self.storage.volumes.make_thin(&name, query.backend.as_deref())
    }

    fn volume(&self, _: &mut Call, name: String, query: VolumeQuery) -> Result<Volume> {
        self.storage.volumes.get(&name, query.backend.as_deref())
    }

    fn resize_volume(
        &self,
        call: &mut Call,
        name: String,
        query: VolumeQuery,
        new: ResizeVolume,
    ) -> Result<Volume> {
        self.operators.check_volumes(&call.caller, [&name])?;
        self.storage.volumes.resize(&name, query.backend.as_deref(), new.size_bytes)
    }

    fn delete_volume(&self, call: &mut Call, name: String, query: DeleteQuery) -> Result<()> {
        self.operators.check_volumes(&call.caller, [&name])?;
        self.storage.volumes.delete(&name, &query)
    }

    fn pools(&self, _: &mut Call, query: VolumeQuery) -> Result<Vec<Pool>> {
        self.pools.list(query.backend.as_deref())
    }

    fn jobs(&self, _: &mut Call) -> Result<Vec<Job>> {
        Ok(self.storage.jobs.list())
    }

    fn cancel_job(&self, _: &mut Call, job: String) -> Result<()> {
        self.storage.jobs.cancel(&job)
    }

    fn back_up(&self, _: &mut Call, guest: String, request: BackUp) -> Result<Download> {
        self.storage.backups.send(&guest, &request)
    }

    fn recover(&self, _: &mut Call, query: RecoverQuery, backup: Upload) -> Result<Recovered> {
        let Storage { recovery, jobs, volumes, .. } = &self.storage;
        let (name, made) = recovery.recover(jobs, &query, backup.0.bytes)?;
        let volumes = made.into_iter().map(|it| volumes.introduce(it)).collect::<Result<_>>()?;
        Ok(Recovered { guest: self.starter.describe(&name)?, volumes })
    }

    fn drives(&self, _: &mut Call, query: VolumeQuery) -> Result<Vec<Drive>> {
        self.disks.list(query.backend.as_deref())
    }

    fn init_disk(&self, _: &mut Call, request: InitDisk) -> Result<()> {
        self.disks.init(&request).map(|()| self.audit.seek_spool())
    }

    fn bridges(&self, _: &mut Call) -> Result<Vec<Bridge>> {
        self.bridges.list()
    }

    fn add_bridge(&self, _: &mut Call, request: AddBridge) -> Result<Bridge> {
        self.bridges.add(&request.spec)
    }

    fn remove_bridge(&self, _: &mut Call, bridge: String, query: BridgeQuery) -> Result<()> {
        self.bridges.remove(&bridge, query.backend.as_deref())
    }

    fn uplinks(&self, _: &mut Call) -> Result<Vec<Uplink>> {
        uplinks::list(&self.vm)
    }

    fn guest_counters(&self, _: &mut Call) -> Result<Vec<GuestCounters>> {
        self.counters.by_guest()
    }

    fn services(&self, _: &mut Call) -> Result<Vec<Service>> {
        status::list(&self.vm)
    }

    fn service(&self, _: &mut Call, name: String) -> Result<Service> {
        status::get(&self.vm, &name)
    }

    fn service_action(
        &self,
        call: &mut Call,
        name: String,
        action: ServiceAction,
    ) -> Result<Service> {
        let (vm, info) = (&self.vm, status::find(&self.vm, &name)?);
        let is_own = info.domid == vm.id();
        match action {
            ServiceAction::Restart if is_own => {
                call.afterwards =
                    Some(Box::new(control::begin_own_restart(vm, &self.guests, &info)?));
                Ok(status::describe(vm, &info))
            }
            ServiceAction::Hold if is_own || info.name() == vm.settings().management.backend => {
                Err(Error::NeededByApi(info.name().into()))
            }
            _ => control::act(vm, &info, action),
        }
    }

    fn upgrade_service(&self, _: &mut Call, name: String, request: Upgrade) -> Result<Service> {
        self.upgrader.upgrade(&name, &request)
    }

    fn dump_service_core(&self, _: &mut Call, name: String) -> Result<Download> {
        self.moves.capture_service(&status::find(&self.vm, &name)?)
    }

    fn service_logs(&self, call: &mut Call, name: String) -> Result<ServiceLogs> {
        logs::read(&self.vm, &self.console, &name, call.caller.role == Role::Admin)
    }

    fn privileges(&self, _: &mut Call) -> Result<Vec<Privileges>> {
        privileges::list(&self.vm)
    }
}
