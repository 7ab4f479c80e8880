//! Updates a host that boots by BIOS, with images that work, that do not, and through power cuts.
//! `operator` updates one that boots by UEFI.

mod broken;
mod power_cuts;
mod site;
