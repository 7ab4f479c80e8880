-- What analysts ask. `xoar audit` calls the same views and functions that they use in psql.

create index on audit.log (boot, subject_serial) where kind = 'create';
create index on audit.log (subject_name, host) where kind in ('create', 'upgrade') and subject_class <> 'guest';
create index on audit.log (detail) where kind in ('create', 'upgrade') and subject_class <> 'guest';
create index on audit.log (image_hash) where kind in ('create', 'upgrade') and subject_class <> 'guest';

-- A boot that lost power ended at some time between its last record and the next boot. Its periods
-- run to the later of the two, so that no exposure is missed.
create view audit.uptimes as
select b.host, b.boot, b.last_heard,
    audit.span(b.started, case when b.closed then b.last_heard
                               when next.started is not null then greatest(next.started, b.last_heard) end) as period,
    case when b.closed then 'shutdown' when next.started is not null then 'lost' end as ended_by
from audit.boots b
left join lateral (
    select n.started from audit.boots n
    where n.host = b.host and n.position > b.position and n.started > b.started
    order by n.position limit 1
) next on true;

create view audit.history as
select r.host, p.boot, p.kind, p.subject as serial, r.subject_domid as domid, r.subject_name as name,
    r.subject_class as class, nullif(p.object, 0) as service_serial,
    case p.kind when 'build' then r.actor_name else r.object_name end as service,
    r.detail, r.image_hash,
    case when p.ended_by is null then audit.span(lower(p.period), upper(u.period)) else p.period end as period,
    coalesce(p.ended_by, u.ended_by) as ended_by
from audit.periods p
join audit.log r using (boot, sequence)
join audit.uptimes u using (boot);

create view audit.vms as
select host, boot, serial, domid, name, class, service as owner, period, ended_by
from audit.history where kind = 'life';

create view audit.dependencies as
select host, boot, serial, name, class, service_serial, service,
    case kind when 'life' then 'owner' when 'build' then 'builder' else kind end as relation,
    case kind when 'link' then nullif(detail, '') end as constraint_group, period, ended_by
from audit.history where service_serial is not null;

-- Each image that a service VM has run. Written over the log so that its small indexes apply.
create view audit.images as
select r.host, r.boot, r.subject_serial as serial, r.subject_name as name, r.subject_class as class,
    r.detail as version, r.image_hash,
    case when p.ended_by is null then audit.span(r.host_time, upper(u.period)) else p.period end as period,
    coalesce(p.ended_by, u.ended_by) as ended_by
from audit.log r
join audit.uptimes u using (boot)
cross join lateral (
    select p.period, p.ended_by from audit.periods p
    where p.boot = r.boot and p.object = 0::bigint and p.period @> r.host_time
        and p.sequence = r.sequence and p.kind = 'image'
    limit 1
) p
where r.kind in ('create', 'upgrade') and r.subject_class <> 'guest';

create type audit.exposure as (
    host text, boot uuid, guest text, serial bigint, domid integer, owner text,
    service text, version text, image_hash bytea, via text, period tstzrange, ended_by text
);

-- The guests that depended on one image of one service VM at some time in `during`. `via` is the
-- VM that the guest itself used, if that was another. A Toolstack's own devices expose its guests
-- only with `via_toolstacks`.
create function audit.dependants(image audit.images, during tstzrange, via_toolstacks boolean)
returns setof audit.exposure language sql stable as $$
    with recursive reach (serial, name, class, domid, via, period, ended_by, path) as (
        select image.serial, null::text, '', 0, null::text, image.period, image.ended_by, array[image.serial]
        union all
        select p.subject, p.subject_name, p.subject_class, p.subject_domid, s.name, p.period * s.period,
            case when p.period &< s.period and p.ended_by is not null then p.ended_by else s.ended_by end,
            s.path || p.subject
        from reach s, lateral (
            select p.*, r.subject_name, r.subject_class, r.subject_domid
            from audit.periods p join audit.log r using (boot, sequence)
            where p.boot = image.boot and p.object = s.serial and p.period && (s.period * during)
            offset 0
        ) p
        where s.class <> 'guest' and (s.class <> 'toolstack' or via_toolstacks) and p.subject <> all (s.path)
    ), merged as (
        select serial, name, domid, via, unnest(range_agg(period)) as period,
            array_agg(upper(period)) as untils, array_agg(ended_by) as reasons
        from reach where class = 'guest' group by serial, name, domid, via
    )
    select image.host, image.boot, name, serial, domid,
        (select object_name from audit.log
         where boot = image.boot and subject_serial = serial and kind = 'create' limit 1),
        image.name, image.version, image.image_hash, via, period,
        reasons[array_position(untils, upper(period))]
    from merged
$$;

create function audit.exposed(
    service text, during tstzrange default '(,)', on_host text default null, via_toolstacks boolean default false
) returns setof audit.exposure language plpgsql stable set jit = off as $$
declare
    image audit.images;
begin
    for image in execute
        'select host, boot, serial, name, class, null, null, range_merge(range_agg(period)),
            (array_agg(ended_by order by lower(period) desc, upper(period) desc))[1]
        from audit.images where name = $1 and ($3 is null or host = $3)
        group by host, boot, serial, name, class having range_agg(period) && $2'
        using service, during, on_host
    loop
        return query select * from audit.dependants(image, during, via_toolstacks);
    end loop;
end $$;
comment on function audit.exposed is 'Who depended on the service VM of that name, and when, whatever image it ran.';

-- The images that `wanted` names: a version, 8 or more digits of a hash, or a service VM.
create function audit.images_named(wanted text, service text default null, on_host text default null)
returns setof audit.images language plpgsql stable set jit = off as $$
declare
    digits text := substring(lower(wanted) from '^(?:sha256:)?([0-9a-f]{8,64})$');
begin
    return query execute
        'select * from audit.images where (version = $1 or name = $1 or image_hash between $2 and $3)
            and ($4 is null or name = $4) and ($5 is null or host = $5)'
        using wanted, decode(rpad(digits, 64, '0'), 'hex'), decode(rpad(digits, 64, 'f'), 'hex'), service, on_host;
end $$;

create function audit.exposed_to_version(
    wanted text, service text default null, on_host text default null, via_toolstacks boolean default false
) returns setof audit.exposure language plpgsql stable set jit = off as $$
declare
    image audit.images;
begin
    for image in select * from audit.images_named(wanted, service, on_host) loop
        return query select * from audit.dependants(image, '(,)', via_toolstacks);
    end loop;
end $$;
comment on function audit.exposed_to_version is 'Who depended on a service VM while it ran that version or image.';

create function audit.configuration(moment timestamptz, on_host text default null)
returns table (
    host text, boot uuid, name text, class text, serial bigint, domid integer, owner text, state text,
    version text, image_hash bytea, linked_to text[]
) language sql stable set jit = off as $$
    select u.host, u.boot, vm.*
    from audit.uptimes u, lateral (
        select min(r.subject_name), min(r.subject_class), p.subject, min(r.subject_domid),
            min(r.object_name) filter (where p.kind = 'life'),
            case when bool_or(p.kind = 'hold') then 'held'
                 when bool_or(p.kind in ('pause', 'build')) then 'paused' else 'running' end,
            (array_agg(r.detail order by r.sequence desc) filter (where p.kind = 'image'))[1],
            (array_agg(r.image_hash order by r.sequence desc) filter (where p.kind = 'image'))[1],
            coalesce(array_agg(distinct r.object_name) filter (where p.kind = 'link'), '{}')
        from audit.periods p join audit.log r using (boot, sequence)
        where p.boot = u.boot and p.period @> moment
        group by p.subject
    ) vm
    where u.period @> moment and (on_host is null or u.host = on_host)
$$;
comment on function audit.configuration is 'Every VM that existed at that moment.';

-- A time as people type it. One with no zone is in the session's. A date alone is the start of
-- that day, or with `last` its final instant.
create function audit.moment(typed text, last boolean default false) returns timestamptz
language plpgsql stable as $$
declare
    words text := lower(regexp_replace(typed, '^\s+|\s+$', '', 'g'));
begin
    if words ~ '^\d.*[a-z]\s+ago$' then
        return now() + words::interval;
    elsif words ~ '^(\d{4}-\d\d?-\d\d?|\d{8}|today|yesterday)$' then
        return words::date::timestamptz + case when last then interval '1 day -1 microsecond' else '0' end;
    elsif words ~ '^(now$|(\d{4}-\d\d?-\d\d?|\d{8}|today|yesterday)[t\s])' then
        return replace(words, ',', '.')::timestamptz;
    elsif words ~ '^\d\d?:\d\d' then
        return (current_date || ' ' || words)::timestamptz;
    elsif words ~ '^@\d+(\.\d+)?$' then
        return to_timestamp(substr(words, 2)::float8);
    end if;
    raise data_exception;
exception when data_exception then
    raise data_exception using
        message = format('%s is not a time', to_json(typed)),
        hint = 'Write 2025-03-01T14:30:00Z, "2025-03-01 14:30", 2025-03-01, 14:30, yesterday, now or "2h ago".';
end $$;
