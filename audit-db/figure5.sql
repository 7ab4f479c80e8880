-- The two queries of the paper's Figure 5, for psql.

-- Which guests depended on a NetBack while it was compromised? The paper pairs each guest's create
-- with its destroy, and so misses those that still run.
select guest, serial, owner, period
from audit.exposed('netback', '[2025-03-01 08:00Z, 2025-03-01 14:00Z]', 'alpha');

-- Which guests, on any host, were ever served by a vulnerable version of it?
select host, guest, serial, owner, period
from audit.exposed_to_version('2.0', 'netback');
