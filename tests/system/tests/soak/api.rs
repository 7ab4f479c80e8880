//! A connection to the Toolstack that is kept open, since a handshake costs more than a request.

use serde::de::DeserializeOwned;
use system_harness::{DEADLINE, Xoar, wait_for};
use xoar_api::{CreateGuest, Created, ErrorKind, Guest, Route, Service};
use xoar_client::{Client, Contexts, Error};

pub const DISK: &str = "shared,raw,xvda,r";
pub const VIF: &str = "bridge=xenbr0";

/// A guest of 8 MiB that runs `bin/ending-probe`.
pub fn small_guest(name: &str, vif: bool, disk: bool) -> CreateGuest {
    let (vifs, disks) = ([VIF].repeat(vif.into()), [DISK].repeat(disk.into()));
    let config =
        format!("name='{name}'\ntype='pvh'\nkernel='tiny'\nmemory=8\nvif={vifs:?}\ndisk={disks:?}");
    CreateGuest { config, ..CreateGuest::default() }
}

pub fn is_not_found(error: &Error) -> bool {
    matches!(error, Error::Refused(refusal) if refusal.kind == ErrorKind::NotFound)
}

pub struct Api(pub Client);

impl Api {
    pub fn new(xoar: &Xoar) -> Self {
        let contexts = Contexts::load(xoar.home()).unwrap();
        Self(Client::new(contexts.get(xoar.context()).unwrap(), DEADLINE).unwrap())
    }

    /// The client repeats a read through any restart, so one that needs only Xen never fails.
    #[track_caller]
    pub fn read<T: DeserializeOwned>(&self, route: &Route) -> T {
        self.0.call(route).unwrap_or_else(|error| panic!("{route:?}: {error}"))
    }

    pub fn guests(&self) -> Vec<Guest> {
        self.read(&Route::Guests)
    }

    pub fn services(&self) -> Vec<Service> {
        self.read(&Route::Services)
    }

    pub fn service(&self, name: &str) -> Service {
        self.services().into_iter().find(|vm| vm.name == name).unwrap()
    }

    pub fn create(&self, request: &CreateGuest) -> Result<Guest, Error> {
        self.0.send(&Route::CreateGuest, request).map(|created: Created| created.guest)
    }

    /// How often something has happened that may fail a request. A backend's restart may not.
    pub fn upsets(&self) -> u64 {
        let count = |vm: &Service| match vm.class.as_str() {
            "toolstack" => vm.restarts,
            "xenstore-logic" => vm.rollbacks.crashes,
            _ => 0,
        };
        self.services().iter().map(count).sum()
    }

    /// Repeats `work` if an upset made it fail, after `undo`.
    #[track_caller]
    pub fn despite_upsets<T, E: std::fmt::Display>(
        &self,
        mut work: impl FnMut() -> Result<T, E>,
        mut undo: impl FnMut(),
    ) -> T {
        loop {
            let before = self.upsets();
            match work() {
                Ok(value) => return value,
                Err(error) => assert!(self.upsets() > before, "{error}"),
            }
            undo();
        }
    }

    /// Sees to it that there is no guest of that name, whatever became of the requests on it.
    #[track_caller]
    pub fn remove(&self, name: &str) {
        let destroy = || match self.0.call(&Route::DestroyGuest(name.into())) {
            Err(error) if is_not_found(&error) => Ok(()),
            outcome => outcome,
        };
        // The Toolstack clears a half-built domain away by itself.
        wait_for(&format!("{name} to go"), || {
            self.despite_upsets(destroy, || ());
            self.guests().iter().all(|guest| guest.name != name).then_some(())
        });
    }
}
