-- The periods that the log implies, kept up to date as records arrive so that no query has to
-- scan the log. Two functions hold the rules. Both ends of a period belong to it.

create extension if not exists btree_gist with schema audit;

create table audit.periods (
    boot     uuid not null,
    sequence bigint not null,
    subject  bigint not null,
    object   bigint not null,
    period   tstzrange not null,
    kind     text not null,
    ended_by text
);
create index on audit.periods using gist (boot, object, period);
create index on audit.periods (boot, subject) where ended_by is null;
comment on table audit.periods is
    'Derived from the log: `sequence` is the opening record, and the subject depends on the object unless that is 0.';

-- The periods that a record opens. The Builder can reach a VM only until that VM first runs.
create function audit.opens(r audit.log) returns table (kind text, object bigint)
language sql immutable as $$
    select kind, coalesce(object, 0) from (values
        ('life',  r.object_serial, r.kind = 'create'),
        ('build', r.actor_serial,  r.kind = 'create'),
        ('image', null,            r.kind in ('create', 'upgrade') and r.subject_class <> 'guest'),
        ('link',  r.object_serial, r.kind = 'link'),
        ('pause', null,            r.kind = 'pause'),
        ('hold',  null,            r.kind = 'hold')
    ) rule (kind, object, applies)
    where applies and r.subject_serial is not null
$$;

-- The earlier periods that a record ends. A null matches anything. Those that are open when their
-- boot ends stay so here, and the views cut them off.
create function audit.ends(r audit.log) returns table (kind text, subject bigint, object bigint)
language sql immutable as $$
    select kind, subject, object from (values
        ('build', r.subject_serial, null::bigint,     r.kind = 'unpause'),
        ('pause', r.subject_serial, null,             r.kind = 'unpause'),
        ('hold',  r.subject_serial, null,             r.kind = 'release'),
        ('image', r.subject_serial, null,             r.kind = 'upgrade'),
        ('link',  r.subject_serial, r.object_serial,  r.kind = 'unlink'),
        (null,    r.subject_serial, null,             r.kind = 'destroy'),
        ('link',  null,             r.subject_serial, r.kind = 'destroy' and r.subject_class <> 'guest')
    ) rule (kind, subject, object, applies)
    where applies and r.subject_serial is not null
$$;

-- A clock that was set back gives a period of one instant.
create function audit.span(since timestamptz, until timestamptz) returns tstzrange
language sql immutable
return tstzrange(since, case when until < since then since else until end, '[]');

create function audit.follow() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    update audit.periods p set period = audit.span(lower(p.period), new.host_time), ended_by = new.kind
    from audit.ends(new) e
    where p.boot = new.boot and p.ended_by is null and p.subject = coalesce(e.subject, p.subject)
        and p.kind = coalesce(e.kind, p.kind) and p.object = coalesce(e.object, p.object);
    insert into audit.periods
    select new.boot, new.sequence, new.subject_serial, o.object, audit.span(new.host_time, null), o.kind
    from audit.opens(new) o;
    return null;
end $$;
revoke all on function audit.follow from public;
create trigger follow after insert on audit.log for each row execute function audit.follow();

-- What audit.periods must hold for one boot, from the log alone.
create function audit.replay(of_boot uuid) returns setof audit.periods language sql stable as $$
    with opened as (
        select r.sequence, r.host_time, r.subject_serial as subject, o.*
        from audit.log r, audit.opens(r) o where r.boot = of_boot
    ), ending as (
        select r.sequence as later, r.host_time as until, r.kind as ended_by,
            e.kind as of_kind, e.subject as of_subject, e.object as of_object
        from audit.log r, audit.ends(r) e where r.boot = of_boot
    ), pairs as (
        select * from opened join ending on of_subject = subject
        union all
        select * from opened join ending on of_subject is null
        union all
        select *, null, null, null, null, null, null from opened
    )
    select distinct on (sequence, kind)
        of_boot, sequence, subject, object, audit.span(host_time, until), kind, ended_by
    from pairs
    where later is null
        or later > sequence and kind = coalesce(of_kind, kind) and object = coalesce(of_object, object)
    order by sequence, kind, later
$$;
