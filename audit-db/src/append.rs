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
        self.append_rows(&Vec::from_iter(records.iter().map(|it| it.row(host))), accept_gap)
    }

    /// The same, for what [`Record::row`] has made.
    pub fn append_rows(&self, rows: &[Value], accept_gap: bool) -> Result<(), Error> {
        // PostgreSQL 14 reads no number of more than 32 bits in the text of an interval.
        const INSERT: &str = "
            insert into audit.log (
                host, boot, sequence, host_time, kind, count, image_hash, detail,
                actor_serial, actor_domid, actor_class, actor_name,
                subject_serial, subject_domid, subject_class, subject_name,
                object_serial, object_domid, object_class, object_name)
            select host, boot, sequence,
                'epoch'::timestamptz + (sent ->> 'time_us')::bigint * interval '1 us',
                kind, count, image_hash, detail,
                actor_serial, actor_domid, actor_class, actor_name,
                subject_serial, subject_domid, subject_class, subject_name,
                object_serial, object_domid, object_class, object_name
            from json_array_elements($1::json) sent, json_populate_record(null::audit.log, sent)
            where set_config('audit.accept_gap', $2, true) is not null";
        let rows = Value::from(rows).to_string();
        self.query(INSERT, &[Some(&rows), Some(&accept_gap.to_string())]).map(drop)
    }

    /// Fails unless this connection could append records for `host`. It leaves none.
    pub fn try_append(&self, host: &str) -> Result<(), Error> {
        let boot = self.texts("select gen_random_uuid()::text", &[])?.concat();
        let row = json!({
            "host": host, "boot": boot, "sequence": 1, "time_us": 0,
            "kind": "boot", "count": 1, "detail": "",
        });
        self.execute("begin")?;
        let outcome = self.append_rows(&[row], false);
        outcome.and(self.execute("rollback"))
    }
}

impl Record {
    /// The record as columns of `audit.log`, with `time_us` since 1970 for `host_time`.
    pub fn row(&self, host: &str) -> Value {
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
