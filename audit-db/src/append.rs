//! Sends records to the table `audit.log`, whose triggers check and chain them.

use serde_json::{Value, json};
use xen_abi::Class;

use crate::{Database, Error, Record};

impl Database {
    /// Adds records to a host's chain, all or none. Those that it holds already are passed over.
    ///
    /// Once a record is in, no earlier one of its boot can follow. So one that would leave a gap
    /// gives [`Error::Gap`], unless `accept_gap` says that the missing ones are lost for good.
    pub fn append(&self, host: &str, records: &[Record], accept_gap: bool) -> Result<(), Error> {
        const INSERT: &str = "
            insert into audit.log (
                host, boot, sequence, host_time, kind, count, image_hash, detail,
                actor_serial, actor_domid, actor_class, actor_name,
                subject_serial, subject_domid, subject_class, subject_name,
                object_serial, object_domid, object_class, object_name)
            select host, boot, sequence, 'epoch'::timestamptz + (sent ->> 'time_us' || ' us')::interval,
                kind, count, image_hash, detail,
                actor_serial, actor_domid, actor_class, actor_name,
                subject_serial, subject_domid, subject_class, subject_name,
                object_serial, object_domid, object_class, object_name
            from json_array_elements($1::json) sent, json_populate_record(null::audit.log, sent)
            where set_config('audit.accept_gap', $2, true) is not null";
        let rows: Value = records.iter().map(|record| record.row(host)).collect();
        self.query(INSERT, &[Some(&rows.to_string()), Some(&accept_gap.to_string())]).map(drop)
    }
}

impl Record {
    /// The record as columns of `audit.log`.
    fn row(&self, host: &str) -> Value {
        let image_hash = Some(&self.image_hash).filter(|hash| **hash != [0; 32]);
        let mut row = json!({
            "host": host,
            "boot": hex::encode(self.boot),
            "sequence": self.sequence,
            "time_us": self.time_ns / 1000,
            "kind": self.kind.name(),
            "count": self.count,
            "image_hash": image_hash.map(|hash| format!("\\x{}", hex::encode(hash))),
            "detail": self.detail,
        });
        for (role, party) in
            [("actor", &self.actor), ("subject", &self.subject), ("object", &self.object)]
        {
            let Some(party) = party else { continue };
            let class = Class::from_raw(party.class).unwrap_or(Class::Custom);
            row[format!("{role}_serial")] = party.serial.into();
            row[format!("{role}_domid")] = party.domid.into();
            row[format!("{role}_class")] = class.name().into();
            row[format!("{role}_name")] = party.name.as_str().into();
        }
        row
    }
}
