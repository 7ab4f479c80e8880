//! Takes each route of the API to the code that serves it. The caller has shown a certificate of
//! this Toolstack's authority; its input is checked where it is used.

use api_http::{Body, Response};
use xoar_api::{
    Caller, CloneVolume, EventKind, MAX_CONSOLE_WRITE_BYTES, Rename, ResizeVolume, Role, Route,
    ServiceAction,
};

use crate::Toolstack;
use crate::builder::Source;
use crate::error::Result;
use crate::json::json;

impl Toolstack {
    pub fn handle(&self, caller: &Caller, route: Route, body: &mut Body) -> Result<Response<'_>> {
        self.authorize(caller, &route)?;
        let (method, target) = route.request_line();
        let is_typing = matches!(route, Route::WriteConsole(..) | Route::WriteScreen(..));
        let response = self.dispatch(caller, route, body)?;
        if method != "GET" && !is_typing {
            self.announce(EventKind::Request, format_args!("{method} {target}"), &caller.key_id);
        }
        Ok(response)
    }

    fn dispatch(&self, caller: &Caller, route: Route, body: &mut Body) -> Result<Response<'_>> {
        Ok(Response::Json(match route {
            Route::Host => json(&self.host_info()?),
            Route::Dmesg => json(&self.dmesg()?),
            Route::Power => {
                return Ok(Response::Last(json(&()), Box::new(self.begin_power(body.json()?)?)));
            }
            Route::SetClock => json(&self.set_clock(body.json()?)?),
            Route::AuditRecords(query) => json(&self.audit_records(query)?),
            Route::Graph => json(&self.graph()?),
            Route::Store(query) => json(&self.dump_store(query.path)?),
            Route::StoreCounters => json(&self.store_counters()?),
            Route::Metrics => return Ok(Response::Metrics(self.metrics()?)),
            Route::Events(query) => {
                return Ok(Response::Events(Box::new(self.events(caller.clone(), query))));
            }
            Route::OpenApi => json(&xoar_api::openapi()),

            Route::Caller => json(caller),
            Route::Revocations => json(&self.revocation_list()?.revoked),
            Route::RevocationList => json(&self.revocation_list()?),
            Route::MergeRevocations => json(&self.merge_revocations(caller, body.json()?)?),
            Route::Revoke(key) => json(&self.revoke(caller, key)?),

            Route::Guests => json(&self.guests()?),
            Route::CreateGuest => json(&self.create_guest(&body.json()?)?),
            Route::Guest(guest) => json(&self.guest(&guest)?),
            Route::DestroyGuest(guest) => json(&self.destroy_guest(&guest)?),
            Route::GuestAction(guest, action) => json(&self.act_on_guest(&guest, action)?),
            Route::RenameGuest(guest) => {
                json(&self.rename_guest(&guest, &body.json::<Rename>()?.name)?)
            }
            Route::GuestConfig(guest) => json(&self.guest_config(&guest)?),
            Route::Vcpus(guest) => json(&self.vcpus(&guest)?),
            Route::WaitGuest(guest, query) => json(&self.wait_for_exit(&guest, query)?),
            Route::ReadConsole(guest, query) => json(&self.read_console(&guest, query)?),
            Route::WriteConsole(guest, query) => {
                json(&self.write_console(&guest, query, &body.bytes(MAX_CONSOLE_WRITE_BYTES)?)?)
            }
            Route::OpenScreen(guest) => json(&self.open_screen(&guest)?),
            Route::ReadScreen(_, query) => json(&self.read_screen(query)?),
            Route::WriteScreen(guest, viewer) => {
                json(&self.write_screen(&guest, viewer, &body.bytes(MAX_CONSOLE_WRITE_BYTES)?)?)
            }
            Route::Disks(guest) => json(&self.disks(&guest)?),
            Route::AttachDisk(guest) => json(&self.attach_disk(&guest, &body.json()?)?),
            Route::DetachDisk(guest, disk, query) => {
                json(&self.detach_disk(&guest, &disk, query.force)?)
            }
            Route::Vifs(guest) => json(&self.vifs(&guest)?),
            Route::AttachVif(guest) => json(&self.attach_vif(&guest, &body.json()?)?),
            Route::DetachVif(guest, vif) => json(&self.detach_vif(&guest, &vif)?),

            Route::StoredGuests => json(&self.stored_guests()?),
            Route::DefineGuest => json(&self.define_guest(body.json()?)?),
            Route::StoredGuest(name) => json(&self.stored_guest(&name)?),
            Route::ForgetGuest(name) => json(&self.forget_guest(&name)?),
            Route::StartGuest(name, query) => json(&self.start_stored(&name, query.paused)?),
            Route::SetAutostart(name) => json(&self.set_autostart(&name, body.json()?)?),

            Route::Volumes(query) => json(&self.volumes(query.backend.as_deref())?),
            Route::CreateVolume => json(&self.create_volume(&body.json()?)?),
            Route::ImportVolume(name, query) => {
                json(&self.import_volume(&name, &query, body.remaining(), body)?)
            }
            Route::ExportVolume(name, query) => {
                let content = self.export_volume(&name, query.backend.as_deref())?;
                return Ok(match query.extents {
                    true => Response::Stream(Box::new(content.extents())),
                    false => Response::Bytes(content.size(), Box::new(content)),
                });
            }
            Route::CloneVolume(source, query) => {
                let CloneVolume { name } = body.json()?;
                json(&self.clone_volume(&source, query.backend.as_deref(), &name)?)
            }
            Route::ResizeVolume(name, query) => {
                let ResizeVolume { size_bytes } = body.json()?;
                json(&self.resize_volume(&name, query.backend.as_deref(), size_bytes)?)
            }
            Route::DeleteVolume(name, query) => json(&self.delete_volume(&name, &query)?),
            Route::Drives(query) => json(&self.drives(&query)?),
            Route::InitDisk => json(&self.init_disk(&body.json()?).inspect(|_| self.seek_spool())?),

            Route::Services => json(&self.services()?),
            Route::Service(name) => json(&self.service(&name)?),
            Route::ServiceAction(name, action) => {
                let info = self.find_service(&name)?;
                if info.domid == self.domid && action == ServiceAction::Restart {
                    let restart = Box::new(self.begin_own_restart(&info)?);
                    return Ok(Response::Last(json(&self.describe_service(&info)), restart));
                }
                if action == ServiceAction::Hold {
                    self.check_holdable(&info)?;
                }
                json(&self.act_on_service(&info, action)?)
            }
            Route::UpgradeService(name) => json(&self.upgrade_service(&name, &body.json()?)?),
            Route::ServiceLogs(name) => {
                json(&self.service_logs(&name, caller.role == Role::Admin)?)
            }
            Route::Privileges => json(&self.privileges()?),
        }))
    }
}
