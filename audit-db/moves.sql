-- A guest across hosts. These run in psql as an analyst.

-- Was `web` ever exposed to version 1.0 of a NetBack, under any name and on any host?
select guest, host, period from audit.exposure_of('web') where service = 'netback' and version = '1.0';

-- Which guests run from memory that was saved or sent while, or after, its guest used that NetBack?
select distinct m.target_guest as guest, m.target_host
from audit.exposed_to_version('1.0', 'netback') e
join audit.moves m on (m.source_boot, m.source_serial) = (e.boot, e.serial)
join audit.move_halves sent on sent.id = m.id and sent.kind = 'move_out'
where m.target_host is not null and m.outcome = 'done' and not sent.period << e.period;

-- Whose memory has left a host in a file, and to which keys?
select guest, source_host, purpose, lower(period), encode(recipients_hash, 'hex')
from audit.moves where purpose in ('capture', 'save');
