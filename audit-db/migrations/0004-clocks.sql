-- When each record was written, by the database's clock. A host's clock may be wrong and may be
-- set at any moment, so the times that it sends are only evidence. Everything here is derived from
-- the chained fields of the log, and `verify` derives it again.
--
-- There are two stages. A correction takes a record's time to its boot's *line*, which has no steps
-- and never runs backwards. It is final once it is written. One shift for each boot then takes the
-- line to the database's clock, and may change as more is learnt.

lock table audit.log in exclusive mode;

-- A day of an interval is always 24 hours here, whatever the session's zone.
create function audit.plus(moment timestamptz, shift interval) returns timestamptz
language sql immutable
return (moment at time zone 'UTC' + shift) at time zone 'UTC';

create function audit.shifted(period tstzrange, shift interval) returns tstzrange
language plpgsql immutable strict as $$
begin
    return case when isempty(period) then period else tstzrange(
        audit.plus(lower(period), shift), audit.plus(upper(period), shift),
        case when lower_inc(period) then '[' else '(' end || case when upper_inc(period) then ']' else ')' end) end;
end $$;

create table audit.clocks (
    boot       uuid primary key,
    host       text not null,
    -- These four are of the boot's latest record.
    position   bigint not null,
    sequence   bigint not null,
    received   timestamptz not null,
    correction interval not null,
    -- The two ends of its line.
    started    timestamptz not null,
    latest     timestamptz not null,
    -- No record was written after it arrived, so the shift is at most this.
    ceiling    interval not null,
    -- The shift, once a record is known to have arrived at once, and whether a later one agrees.
    measured   interval,
    confirmed  boolean not null
);
create index on audit.clocks (host);
comment on table audit.clocks is 'Derived from the log: what the records of each boot say of its clock.';

create table audit.corrections (
    boot       uuid,
    sequence   bigint,
    correction interval not null,
    primary key (boot, sequence)
);
comment on table audit.corrections is 'Derived from the log: what takes host_time to the boot''s line, from that record on.';

create table audit.placements (
    boot       uuid primary key,
    shift      interval not null,
    dated_by   text not null,
    next_start timestamptz
);
comment on table audit.placements is 'Derived from the log: what takes each boot''s line to the database''s clock.';

create table audit.gaps (
    boot  uuid,
    first bigint,
    last  bigint not null,
    primary key (boot, first)
);
comment on table audit.gaps is 'Derived from the log: the sequence numbers that never arrived.';

-- What is known of a boot's clock after one more record.
--
-- A record that waited in a spool says nothing of the clock. One arrived at once if both clocks
-- agree about it, or if it ends a silence that lasted equally long for the host and the database.
create function audit.tick(c audit.clocks, r audit.log) returns audit.clocks
language plpgsql immutable as $$
declare
    slack   constant interval := '2 s';
    step    float8 := case r.kind when 'clock' then substring(r.detail from '^([+-]\d{1,10}\.\d+)s$') end;
    line    timestamptz;
    silence interval;
    drift   interval;
    paced   boolean;
    written timestamptz;
begin
    if c.boot is null then
        c := (r.boot, r.host, r.position, r.sequence, r.received, '0', r.host_time, r.host_time, null, null, false);
    -- A smaller step makes up for drift, and the line follows it.
    elsif abs(step) > 2 then
        c.correction := c.correction - make_interval(secs => step);
    end if;
    line := greatest(audit.plus(r.host_time, c.correction), c.latest);
    silence := line - c.latest;
    drift := silence / 1000;
    paced := silence >= '5 s' and r.received - c.received - silence between -drift - '1 s' and drift + '1 s';
    written := case when r.received - r.host_time between -slack and slack then least(r.host_time, r.received)
                    when paced then r.received end;
    c.ceiling := least(c.ceiling, r.received - line);

    -- A record from the future shows that the measurement was a coincidence.
    if not c.confirmed and r.sequence = c.sequence + 1
        and c.measured - (r.received - line) > slack + drift then
        c.measured := null;
    end if;
    c.confirmed := c.confirmed or paced and c.measured is not null;
    if c.measured is null then
        c.measured := case when written is not null then least(written - line, c.ceiling) end;
    elsif r.received - line < c.measured then
        line := greatest(c.latest, audit.plus(r.received, -c.measured));
    elsif written - line > c.measured + slack then
        line := audit.plus(written, -c.measured);
    end if;

    c.position := r.position;
    c.sequence := r.sequence;
    c.received := r.received;
    c.correction := line - r.host_time;
    c.latest := line;
    return c;
end $$;

create aggregate audit.clock_after(audit.log) (sfunc = audit.tick, stype = audit.clocks);

-- What audit.clocks held after each record of a boot, from the log alone.
create function audit.ticks(of_boot uuid) returns setof audit.clocks language sql stable as $$
    select (c).* from (
        select audit.clock_after(r) over (order by r.sequence rows unbounded preceding) as c
        from audit.log r where r.boot = of_boot
    ) ticks
$$;

create function audit.replay_corrections(of_boot uuid) returns setof audit.corrections language sql stable as $$
    select boot, sequence, correction
    from (select *, lag(correction) over (order by sequence) as before from audit.ticks(of_boot)) ticks
    where correction is distinct from before
$$;

create function audit.replay_gaps(of_boot uuid) returns setof audit.gaps language sql stable as $$
    select of_boot, before + 1, sequence - 1
    from (select sequence, lag(sequence, 1, 0) over (order by sequence) as before
          from audit.log where boot = of_boot) records
    where sequence > before + 1
$$;

-- What audit.placements must hold for one host.
--
-- Boots follow each other in the order of their latest records, since a boot may send its own first
-- records ahead of an earlier boot's spool. One that was never measured takes the latest setting of
-- its clock that puts it between its neighbours and before its records arrived. The battery carries
-- the last setting into the next boot, so the error that was found there gives one more to try. If
-- none fits, the boot comes as late as it can.
create function audit.place(of_host text) returns setof audit.placements language plpgsql stable as $$
declare
    boots    audit.clocks[] := array(select b from audit.clocks b where b.host = of_host order by b.position);
    c        audit.clocks;
    ceilings interval[];
    carried  interval[];
    shifts   interval[];
    sources  text[];
    error    interval;
    edge     timestamptz;
begin
    for i in reverse cardinality(boots)..1 loop
        c := boots[i];
        ceilings[i] := coalesce(c.measured, least(c.ceiling, edge - c.latest));
        carried[i] := case when error not between '-2 s' and '2 s' then error - c.correction end;
        error := coalesce(c.measured, error - c.correction);
        edge := least(edge, audit.plus(c.started, ceilings[i]));
    end loop;

    edge := '-infinity';
    for i in 1..cardinality(boots) loop
        c := boots[i];
        shifts[i] := c.measured;
        if c.measured is null then
            shifts[i] := max(shift)
            from (select -correction from audit.corrections where boot = c.boot union all select carried[i]) settings (shift)
            where shift <= ceilings[i] and audit.plus(c.started, shift) >= edge;
        end if;
        sources[i] := case when c.measured is not null then 'database' when shifts[i] is not null then 'host' else 'order' end;
        edge := case when shifts[i] is null then audit.plus(edge, c.latest - c.started)
                     else greatest(edge, audit.plus(c.latest, shifts[i])) end;
    end loop;

    edge := null;
    for i in reverse cardinality(boots)..1 loop
        c := boots[i];
        shifts[i] := coalesce(shifts[i], least(c.ceiling, edge - c.latest));
        edge := least(edge, audit.plus(c.started, shifts[i]));
    end loop;

    return query
        select b.boot, shifts[i], sources[i], lead(start) over (order by start, i)
        from generate_subscripts(boots, 1) i, lateral (select (boots[i]).*) b, audit.plus(b.started, shifts[i]) start;
end $$;

create procedure audit.keep_placements(of_host text) language sql as $$
    insert into audit.placements
    select * from audit.place(of_host) new where not exists (select from audit.placements old where old.boot = new.boot and old = new)
    on conflict (boot) do update set shift = excluded.shift, dated_by = excluded.dated_by, next_start = excluded.next_start
$$;
revoke all on procedure audit.keep_placements from public;

create function audit.place_new() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp set jit = off as $$
declare
    of_host text;
begin
    for of_host in select distinct host from added loop
        call audit.keep_placements(of_host);
    end loop;
    return null;
end $$;
revoke all on function audit.place_new from public;
create trigger place after insert on audit.log referencing new table as added
    for each statement execute function audit.place_new();

-- Periods are on their boot's line. Which of them overlap is decided by their records' numbers.
alter table audit.periods add column last bigint;
comment on column audit.periods.last is 'The sequence number of the record that ended it.';
comment on column audit.periods.period is 'On the boot''s line; the views add the boot''s shift.';
create index on audit.periods (boot, sequence) where kind = 'image';

create or replace function audit.follow() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    before audit.clocks;
    c      audit.clocks;
begin
    select * into before from audit.clocks where boot = new.boot;
    c := audit.tick(before, new);
    insert into audit.clocks select c.* on conflict (boot) do update set
        (position, sequence, received, correction, latest, ceiling, measured, confirmed) =
        (c.position, c.sequence, c.received, c.correction, c.latest, c.ceiling, c.measured, c.confirmed);
    if c.correction is distinct from before.correction then
        insert into audit.corrections values (new.boot, new.sequence, c.correction);
    end if;
    if new.sequence > coalesce(before.sequence, 0) + 1 then
        insert into audit.gaps values (new.boot, coalesce(before.sequence, 0) + 1, new.sequence - 1);
    end if;

    update audit.periods p set period = audit.span(lower(p.period), c.latest), ended_by = new.kind, last = new.sequence
    from audit.ends(new) e
    where p.boot = new.boot and p.ended_by is null and p.subject = coalesce(e.subject, p.subject)
        and p.kind = coalesce(e.kind, p.kind) and p.object = coalesce(e.object, p.object);
    insert into audit.periods
    select new.boot, new.sequence, new.subject_serial, o.object, audit.span(c.latest, null), o.kind
    from audit.opens(new) o;
    return null;
end $$;

create or replace function audit.replay(of_boot uuid) returns setof audit.periods language sql stable as $$
    with ticks as (
        select sequence, latest from audit.ticks(of_boot)
    ), opened as (
        select sequence, latest as since, r.subject_serial as subject, o.*
        from audit.log r join ticks using (sequence), audit.opens(r) o where r.boot = of_boot
    ), ending as (
        select sequence as later, latest as until, r.kind as ended_by,
            e.kind as of_kind, e.subject as of_subject, e.object as of_object
        from audit.log r join ticks using (sequence), audit.ends(r) e where r.boot = of_boot
    ), pairs as (
        select * from opened join ending on of_subject = subject
        union all
        select * from opened join ending on of_subject is null
        union all
        select *, null, null, null, null, null, null from opened
    )
    select distinct on (sequence, kind)
        of_boot, sequence, subject, object, audit.span(since, until), kind, ended_by, later
    from pairs
    where later is null
        or later > sequence and kind = coalesce(of_kind, kind) and object = coalesce(of_object, object)
    order by sequence, kind, later
$$;

-- Whether the host lives on after its closing record. Its Toolstack may link itself to a BlkBack
-- just to spool that record, so only what happens to guests counts.
create function audit.reopens(r audit.log) returns boolean language sql immutable
return r.kind in ('create', 'link') and r.subject_class is not distinct from 'guest';

-- Only the rule for `closed` differs from the first migration's.
create or replace function audit.append() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    head  audit.hosts;
    known audit.boots;
    field text;
    bytes bytea;
begin
    select * into head from audit.hosts where host = new.host and role = session_user for update;
    select * into known from audit.boots where boot = new.boot;
    if head.host is null or known.host <> new.host then
        raise insufficient_privilege using
            message = format('role %I may not write boot %s of host %L', session_user, new.boot, new.host),
            hint = 'Run `xoar audit init --host NAME`, and put that role in the host''s `audit` setting as user=.';
    end if;

    if new.sequence <= known.last_sequence then
        -- A host that missed the answer to a commit sends those records again.
        perform from audit.log r where r.boot = new.boot and r.sequence = new.sequence
            and audit.content(r) = audit.content(new);
        if found then return null; end if;
        raise unique_violation using
            message = format('record %s of boot %s contradicts the log', new.sequence, new.boot);
    end if;
    if new.sequence > coalesce(known.last_sequence, 0) + 1
        and current_setting('audit.accept_gap', true) is distinct from 'true' then
        raise check_violation using
            message = format('the records before %s of boot %s have not arrived', new.sequence, new.boot);
    end if;

    new.position := head.position + 1;
    new.received := clock_timestamp();
    bytes := head.hash;
    foreach field in array
        audit.content(new) || array[new.position::text, extract(epoch from new.received)::text]
    loop
        bytes := bytes || coalesce(
            int4send(length(convert_to(field, 'UTF8'))) || convert_to(field, 'UTF8'), int4send(-1));
    end loop;
    new.hash := sha256(bytes);

    update audit.hosts set position = new.position, hash = new.hash where host = new.host;
    insert into audit.boots as b
    values (new.boot, new.host, new.position, new.host_time, new.sequence, new.host_time,
            new.kind = 'shutdown')
    on conflict (boot) do update set
        last_sequence = excluded.last_sequence,
        last_heard = greatest(b.last_heard, excluded.last_heard),
        closed = excluded.closed or b.closed and not audit.reopens(new);
    return new;
end $$;

-- The records that are here already.
set local jit = off;
update audit.boots b set closed = true where not closed and 'shutdown' = (
    select kind from audit.log r where r.boot = b.boot and (kind = 'shutdown' or audit.reopens(r))
    order by sequence desc limit 1);
insert into audit.clocks
select c.* from audit.boots b, lateral (select * from audit.ticks(b.boot) order by sequence desc limit 1) c;
insert into audit.corrections select c.* from audit.boots b, audit.replay_corrections(b.boot) c;
insert into audit.gaps select g.* from audit.boots b, audit.replay_gaps(b.boot) g;
insert into audit.placements select p.* from (select distinct host from audit.boots) h, audit.place(h.host) p;
delete from audit.periods;
insert into audit.periods select p.* from audit.boots b, audit.replay(b.boot) p;
