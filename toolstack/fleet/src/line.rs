//! A host's API with its types, for as long as this controller leads. Every call blocks.

use std::io::Read;
use std::sync::Arc;

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use xoar_api::{DeleteQuery, ErrorKind, Move, MoveState, MoveStep, Route, Volume, VolumeQuery};

use crate::leader::Lead;
use crate::names::Identity;
use crate::toolstack::{Error, Result, Toolstack};

#[derive(Clone)]
pub struct Line {
    pub toolstack: Arc<dyn Toolstack>,
    pub lead: Lead,
}

fn typed<T: DeserializeOwned>(answer: Value) -> Result<T> {
    serde_json::from_value(answer)
        .map_err(|error| Error::Unfit(format!("cannot read the host's answer: {error}")))
}

pub fn if_found<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == Some(ErrorKind::NotFound) => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub fn on(blkback: &str) -> VolumeQuery {
    VolumeQuery { backend: Some(blkback.into()) }
}

/// Runs blocking work off the threads that serve the cluster.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(outcome) => outcome,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and drops this task next.
        Err(_) => std::future::pending().await,
    }
}

impl Line {
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let line = self.clone();
        blocking(move || work(&line)).await
    }

    /// Work that was under way when the lead ran out must not meet the next leader's.
    fn toolstack(&self) -> Result<&dyn Toolstack> {
        let lost = || Error::NoAnswer("this controller no longer leads".into());
        self.lead.is_held().then_some(&*self.toolstack).ok_or_else(lost)
    }

    pub fn call<T: DeserializeOwned>(&self, route: Route) -> Result<T> {
        typed(self.toolstack()?.ask(&route, None)?)
    }

    pub fn send<T: DeserializeOwned>(&self, route: Route, body: &impl Serialize) -> Result<T> {
        typed(self.toolstack()?.ask(&route, Some(json!(body)))?)
    }

    pub fn upload(&self, route: Route, body: &mut dyn Read) -> Result<()> {
        self.toolstack()?.upload(&route, body).map(drop)
    }

    pub fn download(&self, route: Route) -> Result<Box<dyn Read>> {
        self.toolstack()?.download(&route)
    }

    pub fn guest(&self, id: &Identity) -> Result<Option<xoar_api::Guest>> {
        if_found(self.call(Route::Guest(id.vm.clone())))
    }

    pub fn volumes(&self) -> Result<Vec<Volume>> {
        self.call(Route::Volumes(VolumeQuery::default()))
    }

    /// Returns `None` also for an import that has not ended, which the next one replaces.
    pub fn volume(&self, name: &str, blkback: &str) -> Result<Option<Volume>> {
        match if_found(self.call(Route::Volume(name.into(), on(blkback)))) {
            Err(error) if error.kind() == Some(ErrorKind::Conflict) => Ok(None),
            outcome => outcome,
        }
    }

    pub fn delete_volume(&self, Volume { name, backend, .. }: Volume) -> Result<()> {
        let query = DeleteQuery { backend: Some(backend), force: false };
        if_found(self.call::<()>(Route::DeleteVolume(name, query))).map(drop)
    }

    pub fn moves(&self, id: &Identity) -> Result<Vec<Move>> {
        let all: Vec<Move> = self.call(Route::Moves)?;
        Ok(all.into_iter().filter(|it| it.guest == id.vm).collect())
    }

    pub fn step(&self, id: &str, step: MoveStep) -> Result<MoveState> {
        self.call(Route::MoveStep(id.into(), step))
    }

    /// Removes all that the host has of a guest: its migrations, its VM and its disks.
    pub fn clear(&self, id: &Identity) -> Result<()> {
        for Move { id, .. } in self.moves(id)? {
            if self.step(&id, MoveStep::Cancel)? != MoveState::Over {
                self.step(&id, MoveStep::Finish)?;
            }
        }
        if_found(self.call::<()>(Route::DestroyGuest(id.vm.clone())))?;
        let own = id.disks();
        let mut disks = self.volumes()?.into_iter().filter(|it| it.name.starts_with(&own));
        disks.try_for_each(|disk| self.delete_volume(disk))
    }
}
