//! Reads the pcap file that a transaction's recorder has written. Its bytes are passed on unread.

use std::io::Read;

use inspection::Capture;
use xoar_api::body::Download;
use xoar_transactions::Transactions;

use crate::error::Result;
use crate::storage::catalog::Catalog;

pub fn read(transactions: &Transactions, catalog: &Catalog, guest: &str) -> Result<Download> {
    let (backend, volume) = transactions.capture(guest)?;
    let mut content = catalog.read(&catalog.finished(&volume, Some(&backend))?)?;
    let mut first = [0; Capture::START as usize];
    content.read_exact(&mut first)?;
    // The volume's size bounds whatever length the recorder has stated.
    Ok(Download::reading(content.take(Capture::decode(&first).map_or(0, |it| it.bytes))))
}
