//! Makes a guest on the host where it has its place, and again when it has ended. Each step looks
//! first for what an earlier try has made.

use std::net::IpAddr;
use std::time::Duration;

use xoar_api::{CloneVolume, CreateGuest, CreateVolume, Created, ErrorKind, Exit, ImportQuery};
use xoar_api::{ResizeVolume, Route, Vif, Volume, WaitQuery};

use super::look::{Halt, LONGEST, Look, Result};
use super::plan::Plan;
use crate::cluster::now_ms;
use crate::line::{Line, on};
use crate::names::{Identity, image_volume};
use crate::peer::runs;
use crate::resources::{File, Format, Place, State};
use crate::toolstack::{self, Error};

/// A guest that has run for so many polls starts again at once when it ends.
const STEADY: u32 = 60;

impl Look<'_> {
    /// Returns once the guest runs, or has ended and had better move before it starts again.
    pub async fn keep_running(&mut self, line: &Line, is_evicted: bool) -> Result<()> {
        let Place { host, .. } = self.place();
        let peer = self.fleet.peer(&host);
        if self.status.started_ms.is_some() && peer.known().running.contains(&self.id.vm) {
            return Ok(());
        }
        let _turn = peer.turns.try_acquire().map_err(|_| self.soon())?;
        // The guest was about to go elsewhere when its host came back, and is being deleted there.
        if self
            .fleet
            .hosts
            .get(None, &host)
            .is_some_and(|it| it.status.leftovers.contains_key(&self.id.uid))
        {
            return Err(self.soon());
        }
        let id = self.id.clone();
        let found = line.run(move |line| line.guest(&id)).await;
        match found.map_err(|error| self.retry(State::Unknown, &host, &error))? {
            Some(guest) if runs(&guest) => {}
            Some(guest) => {
                let why = format!("its VM on {host} is {}", xoar_api::word(guest.state));
                return Err(self.wait(1, State::Stopped, "NotRunning", &why));
            }
            None if self.status.started_ms.is_some() => return Err(self.note_end(line).await),
            None if is_evicted && (!self.status.has_disks || self.guest.spec.disposable) => {
                self.vacate(State::Stopped).await?;
                return Err(self.unplace());
            }
            None if is_evicted && self.can_move() => return Ok(()),
            None => self.start(line).await?,
        }
        peer.known().running.insert(self.id.vm.clone());
        (self.status.has_disks, self.status.avoid) = (true, None);
        self.status.started_ms.get_or_insert_with(now_ms);
        Ok(())
    }

    async fn note_end(&mut self, line: &Line) -> Halt {
        let route = Route::WaitGuest(self.id.vm.clone(), WaitQuery::default());
        let why = match line.run(|line| line.call::<Option<Exit>>(route)).await {
            Ok(Some(Exit { boot_error: Some(why), .. })) => format!("it cannot boot: {why}"),
            Ok(Some(exit)) => format!("it has ended by {}", xoar_api::word(exit.reason)),
            _ => format!("{} no longer has it, as after a reboot", self.place().host),
        };
        let lived = now_ms().saturating_sub(self.status.started_ms.take().unwrap_or(0));
        if Duration::from_millis(lived) > self.fleet.options.poll * STEADY {
            self.status.failures = 0;
        }
        (self.status.restarts, self.status.address) = (self.status.restarts + 1, None);
        self.say(State::Stopped, "Ended", &why);
        self.back_off()
    }

    async fn start(&mut self, line: &Line) -> Result<()> {
        self.await_retry()?;
        self.confirm().await?;
        let (guest, source, place) = (self.guest.clone(), self.source(), self.place());
        let plan = Plan::new(&guest, &source).map_err(|why| self.invalid("BadSpec", &why))?;
        let is_new = !self.status.has_disks || guest.spec.disposable;
        let files = source.spec.boot_files().map(|(_, file)| (file, Format::Raw));
        let files = files.chain(is_new.then_some((&source.spec.disk, source.spec.format)));
        let mut outcome = self.stock(line, &place, files.collect()).await?;
        if outcome.is_ok() {
            let base = image_volume(&source.spec.disk, source.spec.format, &place.blkback);
            let (id, blkback, config) =
                (self.id.clone(), place.blkback.clone(), plan.config(&place));
            let sizes = plan.disk_bytes.clone();
            let create = move |line: &Line| {
                if is_new {
                    make_disks(line, &id, &blkback, &base, &sizes)?;
                }
                let request = CreateGuest { config, ..CreateGuest::default() };
                line.send::<Created>(Route::CreateGuest, &request).map(drop)
            };
            outcome = line.run(create).await;
        }
        let Err(error) = outcome else { return Ok(()) };

        let (why, halt) = (self.explain(&place.host, &error), self.back_off());
        let is_full = matches!(error.kind(), Some(ErrorKind::Exhausted | ErrorKind::Constraint));
        if is_full && !self.status.has_disks {
            self.vacate(State::Starting).await?;
            self.unplace();
            self.status.avoid = Some(place.host);
        }
        let state = if self.status.has_disks { State::Stopped } else { self.status.state };
        self.say(state, "CannotStart", &why);
        Err(halt)
    }

    /// Copies those of the files to a BlkBack that it lacks. The inner error is the host's.
    pub async fn stock(
        &self,
        line: &Line,
        place: &Place,
        files: Vec<(&File, Format)>,
    ) -> Result<toolstack::Result<()>> {
        for (file, format) in files {
            let name = image_volume(file, format, &place.blkback);
            let (volume, blkback) = (name.clone(), place.blkback.clone());
            match line.run(move |line| line.volume(&volume, &blkback)).await {
                Ok(Some(_)) => continue,
                Ok(None) => {}
                Err(error) => return Ok(Err(error)),
            }
            let _turn = self.fleet.try_turn(format!("{}/{name}", place.host)).ok_or(self.soon())?;
            let _transfer = self.fleet.transfers.try_acquire().map_err(|_| self.soon())?;
            let (files, file, blkback) =
                (self.fleet.files.clone(), file.clone(), place.blkback.clone());
            let import = move |line: &Line| {
                // Another Guest may have had its turn since.
                if line.volume(&name, &blkback)?.is_some() {
                    return Ok(());
                }
                let unfit = |error| Error::Unfit(format!("cannot read its Image: {error}"));
                let file = files.get(&file).map_err(unfit)?;
                let query =
                    ImportQuery { backend: Some(blkback), stream: true, ..Default::default() };
                let mut stream = crate::files::stream(&file, format).map_err(unfit)?;
                line.upload(Route::ImportVolume(name, query), &mut stream)
            };
            if let Err(error) = line.run(import).await {
                return Ok(Err(error));
            }
        }
        Ok(Ok(()))
    }

    /// Returns the time until the next look, which grows for a guest that takes no address.
    pub async fn learn_address(&mut self, line: &Line) -> Duration {
        let (peer, route) = (self.fleet.peer(&self.place().host), Route::Vifs(self.id.vm.clone()));
        let Ok(_turn) = peer.turns.try_acquire() else { return self.fleet.options.poll };
        if let Ok(vifs) = line.run(|line| line.call::<Vec<Vif>>(route)).await {
            let all = vifs.iter().flat_map(|vif| &vif.addresses).filter_map(|it| it.parse().ok());
            let is_local = |it: &IpAddr| matches!(it, IpAddr::V6(it) if it.is_unicast_link_local());
            let best = all.filter(|it| !is_local(it)).min_by_key(IpAddr::is_ipv6);
            // A NetBack learns the address of a guest that has migrated only when that uses it.
            self.status.address = best.map(|it| it.to_string()).or(self.status.address.take());
        }
        let age =
            Duration::from_millis(now_ms().saturating_sub(self.status.started_ms.unwrap_or(0)));
        let longest = self.fleet.options.poll * LONGEST;
        if self.status.address.is_some() {
            longest
        } else {
            (age / 4).clamp(self.fleet.soon(), longest)
        }
    }
}

fn make_disks(
    line: &Line,
    id: &Identity,
    blkback: &str,
    base: &str,
    sizes: &[u64],
) -> toolstack::Result<()> {
    for (index, &size_bytes) in sizes.iter().enumerate() {
        let name = id.disk(index);
        let volume: Volume = match line.volume(&name, blkback)? {
            Some(volume) => volume,
            None if index == 0 => {
                line.send(Route::CloneVolume(base.into(), on(blkback)), &CloneVolume { name })?
            }
            None => {
                let request = CreateVolume {
                    name,
                    size_bytes,
                    reserved: false,
                    backend: Some(blkback.into()),
                };
                line.send(Route::CreateVolume, &request)?
            }
        };
        if volume.size_bytes < size_bytes {
            line.send::<Volume>(
                Route::ResizeVolume(volume.name, on(blkback)),
                &ResizeVolume { size_bytes },
            )?;
        }
    }
    Ok(())
}
