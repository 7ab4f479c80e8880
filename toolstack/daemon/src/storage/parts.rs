//! Makes the parts that serve the API's routes for volumes and backups.

use std::sync::Arc;

use xoar_guests::Guests;

use super::admin::VolumeAdmin;
use super::backups::Backups;
use super::catalog::Catalog;
use super::exports::Exports;
use super::imports::Imports;
use super::instant::Instants;
use super::jobs::Jobs;
use super::needs::Needs;
use super::reading::Reader;
use super::recovery::Recovery;
use super::reverts::Reverts;
use super::unfinished::Unfinished;
use super::writing::Writer;
use crate::error::Result;
use crate::kernel::cache::ImageCache;
use crate::stored::configs::StoredConfigs;
use crate::transactions::holds::Holds;
use crate::vm::Vm;

pub struct Storage {
    pub volumes: VolumeAdmin,
    pub imports: Imports,
    pub exports: Exports,
    pub backups: Arc<Backups>,
    pub recovery: Arc<Recovery>,
    pub catalog: Arc<Catalog>,
    pub unfinished: Arc<Unfinished>,
    pub reader: Arc<Reader>,
    pub jobs: Arc<Jobs>,
}

impl Storage {
    #[expect(clippy::too_many_arguments, reason = "each is a part that these need")]
    pub fn open(
        vm: &Arc<Vm>,
        catalog: &Arc<Catalog>,
        unfinished: &Arc<Unfinished>,
        needs: &Arc<Needs>,
        images: &Arc<ImageCache>,
        configs: &Arc<StoredConfigs>,
        guests: &Arc<Guests>,
        holds: &Arc<Holds>,
        jobs: Arc<Jobs>,
    ) -> Result<Self> {
        // Each part is made from those above it.
        let reader = Arc::new(Reader::new(catalog, unfinished));
        let writer = Arc::new(Writer::new(catalog, unfinished));
        let reverts = Arc::new(Reverts::new(catalog, images, guests, holds));
        let instants = Instants::open(vm, unfinished, guests)?;
        Ok(Self {
            volumes: VolumeAdmin::new(catalog, unfinished, needs, &reverts, guests, &jobs),
            imports: Imports::new(catalog, unfinished, &reader, &writer, &reverts, &jobs),
            exports: Exports::new(catalog, &reader, &jobs),
            backups: Backups::new(vm, catalog, instants, &reader, configs, guests, &jobs).into(),
            recovery: Recovery::new(catalog, needs, &reader, &writer, &reverts, configs, guests)
                .into(),
            catalog: catalog.clone(),
            unfinished: unfinished.clone(),
            reader,
            jobs,
        })
    }
}
