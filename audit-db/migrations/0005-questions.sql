-- What analysts ask, with corrected times. A name that the log has never seen is an error, so that
-- a typing mistake cannot read as "nobody was exposed", and an answer that may lack records warns.

-- The runs of records that have one correction. Adding `shift` to their host_time gives their time.
create view audit.stretches as
select boot, k.sequence as first, coalesce(next.sequence - 1, c.sequence) as last, k.correction + p.shift as shift
from audit.corrections k
join audit.clocks c using (boot)
join audit.placements p using (boot)
left join lateral (
    select n.sequence from audit.corrections n where n.boot = k.boot and n.sequence > k.sequence
    order by n.sequence limit 1
) next on true;

create view audit.records as
select audit.plus(r.host_time, k.correction + p.shift) as time, r.*
from audit.log r
join audit.placements p using (boot)
cross join lateral (
    select k.correction from audit.corrections k where k.boot = r.boot and k.sequence <= r.sequence
    order by k.sequence desc limit 1
) k;
comment on view audit.records is 'The log, with the time of each record by the database''s clock.';

-- A boot that lost power ended at some time between its last record and the next boot. Its periods
-- run to the later of the two, so that no exposure is missed.
create or replace view audit.uptimes as
select b.host, boot, audit.plus(c.latest, p.shift) as last_heard,
    audit.span(audit.plus(c.started, p.shift),
        case when b.closed then audit.plus(c.latest, p.shift)
             when p.next_start is not null then greatest(p.next_start, audit.plus(c.latest, p.shift)) end) as period,
    case when b.closed then 'shutdown' when p.next_start is not null then 'lost' end as ended_by,
    p.shift, p.dated_by
from audit.boots b
join audit.clocks c using (boot)
join audit.placements p using (boot);

create or replace view audit.history as
select r.host, p.boot, p.kind, p.subject as serial, r.subject_domid as domid, r.subject_name as name,
    r.subject_class as class, nullif(p.object, 0) as service_serial,
    case p.kind when 'build' then r.actor_name else r.object_name end as service,
    r.detail, r.image_hash,
    audit.span(audit.plus(lower(p.period), u.shift), coalesce(audit.plus(upper(p.period), u.shift), upper(u.period))) as period,
    coalesce(p.ended_by, u.ended_by) as ended_by
from audit.periods p
join audit.log r using (boot, sequence)
join audit.uptimes u using (boot);

create or replace view audit.images as
select r.host, r.boot, r.subject_serial as serial, r.subject_name as name, r.subject_class as class,
    r.detail as version, r.image_hash,
    audit.span(audit.plus(lower(p.period), u.shift), coalesce(audit.plus(upper(p.period), u.shift), upper(u.period))) as period,
    coalesce(p.ended_by, u.ended_by) as ended_by, int8range(r.sequence, p.last, '[]') as records
from audit.log r
join audit.uptimes u using (boot)
cross join lateral (
    select p.period, p.ended_by, p.last from audit.periods p
    where p.boot = r.boot and p.sequence = r.sequence and p.kind = 'image'
    limit 1
) p
where r.kind in ('create', 'upgrade') and r.subject_class <> 'guest';

-- The service VMs whose `create` is in a gap, and that are known from the records that name them.
create view audit.undescribed as
select u.host, boot, vm.serial, vm.name, vm.class, u.period, u.ended_by
from (select distinct boot from audit.gaps) gap
join audit.uptimes u using (boot)
cross join lateral (
    select distinct party.* from audit.log r, lateral (values
        (r.actor_serial, r.actor_name, r.actor_class),
        (r.subject_serial, r.subject_name, r.subject_class),
        (r.object_serial, r.object_name, r.object_class)) party (serial, name, class)
    where r.boot = gap.boot and party.class <> 'guest'
) vm
where not exists (select from audit.log r where r.boot = gap.boot and r.subject_serial = vm.serial and r.kind = 'create');

create function audit.unknown(what text, name text, on_host text, known text[]) returns void
language plpgsql stable as $$
begin
    raise undefined_object using message = format('the audit log has no %s %s%s; it has %s',
        what, coalesce(to_json(name), 'null'), ' on ' || on_host,
        coalesce((select string_agg(one, ', ') from (select distinct one from unnest(known) one order by 1 limit 20) few),
                 'none yet'));
end $$;

-- No name stands for every host.
create function audit.require_host(on_host text) returns void language plpgsql stable as $$
begin
    if on_host is not null and not exists (select from audit.hosts where host = on_host) then
        perform audit.unknown('host', on_host, null, array(select host from audit.hosts));
    end if;
end $$;

-- A sentence for each gap that could change an answer about `during`. A lost record bears on all
-- that follows it in its boot, and whole boots may be lost before a boot's first records. A boot
-- that has no closing record may have had more after its last.
create function audit.gaps_in(during tstzrange, on_host text default null) returns setof text
language sql stable as $$
    select audit.require_host(on_host);

    select sentence from (
        select u.host, lower(u.period), g.first,
            format('%s lacks records %s to %s of boot %s%s, so the answer may be incomplete; the log resumes at %s',
                u.host, g.first, g.last, u.boot, case g.first when 1 then ' and perhaps earlier boots' end,
                (select to_json(time) #>> '{}' from audit.records r where r.boot = g.boot and r.sequence = g.last + 1))
        from audit.gaps g join audit.uptimes u using (boot)
        where during && case g.first when 1 then tstzrange(null, upper(u.period), '[]') else u.period end
        union all
        select u.host, lower(u.period), null,
            format('boot %s of %s has no closing record, so the answer may lack what began there after %s',
                u.boot, u.host, to_json(u.last_heard) #>> '{}')
        from audit.boots b join audit.uptimes u using (boot)
        where not b.closed and u.ended_by = 'lost' and during && audit.span(u.last_heard, upper(u.period))
    ) gap (host, started, first, sentence)
    where on_host is null or host = on_host
    order by host, started, first
$$;

create function audit.warn_of_gaps(during tstzrange, on_host text) returns void language plpgsql stable as $$
declare
    gap text;
begin
    for gap in select audit.gaps_in(during, on_host) loop
        raise warning '%', gap;
    end loop;
end $$;

create function audit.require_service(service text, on_host text) returns void
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
begin
    perform audit.require_host(on_host);
    perform from audit.log where kind in ('create', 'upgrade') and subject_class <> 'guest'
        and subject_name = service and (on_host is null or host = on_host) order by subject_name, host limit 1;
    if found then return; end if;
    perform from audit.undescribed where name = service and (on_host is null or host = on_host) limit 1;
    if found then return; end if;
    perform audit.unknown('service VM', service, on_host, array(
        select subject_name from audit.log
        where kind = 'create' and subject_class <> 'guest' and subject_class not like 'mover-%'
            and (on_host is null or host = on_host)
        union select name from audit.undescribed where class not like 'mover-%' and (on_host is null or host = on_host)));
end $$;

create or replace function audit.dependants(image audit.images, during tstzrange, via_toolstacks boolean)
returns setof audit.exposure language sql stable as $$
    with recursive reach (serial, name, class, domid, via, period, records, ended_by, path, shift) as (
        select image.serial, null::text, '', 0, null::text, image.period, image.records, image.ended_by,
            array[image.serial], (select shift from audit.placements where boot = image.boot)
        union all
        select p.subject, p.subject_name, p.subject_class, p.subject_domid, s.name,
            audit.shifted(p.period, s.shift) * s.period, p.records * s.records,
            case when p.records &< s.records and p.ended_by is not null then p.ended_by else s.ended_by end,
            s.path || p.subject, s.shift
        from reach s, lateral (
            select p.*, int8range(p.sequence, p.last, '[]') as records, r.subject_name, r.subject_class, r.subject_domid
            from audit.periods p join audit.log r using (boot, sequence)
            where p.boot = image.boot and p.object = s.serial and p.period && audit.shifted(s.period * during, -s.shift)
            offset 0
        ) p
        where s.class <> 'guest' and (s.class <> 'toolstack' or via_toolstacks) and p.subject <> all (s.path)
            and p.records && s.records
            -- What a Mover depends on gets only ciphertext from it.
            and p.subject_class not like 'mover-%'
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

create or replace function audit.exposed(
    service text, during tstzrange default '(,)', on_host text default null, via_toolstacks boolean default false
) returns setof audit.exposure language plpgsql stable set jit = off as $$
declare
    image audit.images;
begin
    perform audit.require_service(service, on_host), audit.warn_of_gaps(during, on_host);
    for image in execute
        'select host, boot, serial, name, class, null, null, range_merge(range_agg(period)),
            (array_agg(ended_by order by lower(records) desc nulls last))[1], range_merge(range_agg(records))
        from (select host, boot, serial, name, class, period, ended_by, records from audit.images
              union all select *, ''(,)'' from audit.undescribed) images
        where name = $1 and ($3 is null or host = $3)
        group by host, boot, serial, name, class having range_agg(period) && $2'
        using service, during, on_host
    loop
        return query select * from audit.dependants(image, during, via_toolstacks);
    end loop;
end $$;

create or replace function audit.images_named(wanted text, service text default null, on_host text default null)
returns setof audit.images language plpgsql stable set jit = off as $$
declare
    digits text := substring(lower(wanted) from '^(?:sha256:)?([0-9a-f]{8,64})$');
begin
    perform audit.require_host(on_host);
    perform audit.require_service(service, on_host) where service is not null;
    return query execute
        'select * from audit.images where (version = $1 or name = $1 or image_hash between $2 and $3)
            and ($4 is null or name = $4) and ($5 is null or host = $5)'
        using wanted, decode(rpad(digits, 64, '0'), 'hex'), decode(rpad(digits, 64, 'f'), 'hex'), service, on_host;
    if not found then
        perform audit.unknown('version or image', wanted, on_host, array(
            select distinct format('%s of %s', detail, case when subject_class like 'mover-%' then 'a Mover' else subject_name end)
            from audit.log
            where kind in ('create', 'upgrade') and subject_class <> 'guest'
                and (service is null or subject_name = service) and (on_host is null or host = on_host)));
    end if;
end $$;

create or replace function audit.exposed_to_version(
    wanted text, service text default null, on_host text default null, via_toolstacks boolean default false
) returns setof audit.exposure language plpgsql stable set jit = off as $$
declare
    image audit.images;
begin
    perform audit.warn_of_gaps('(,)', on_host);
    for image in select * from audit.images_named(wanted, service, on_host) loop
        return query select * from audit.dependants(image, '(,)', via_toolstacks);
    end loop;
end $$;

create or replace function audit.configuration(moment timestamptz, on_host text default null)
returns table (
    host text, boot uuid, name text, class text, serial bigint, domid integer, owner text, state text,
    version text, image_hash bytea, linked_to text[]
) language sql stable set jit = off as $$
    select audit.warn_of_gaps(tstzrange(moment, moment, '[]'), on_host);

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
        where p.boot = u.boot and p.period @> audit.plus(moment, -u.shift)
        group by p.subject
    ) vm
    where u.period @> moment and (on_host is null or u.host = on_host)
$$;

-- A zone as people type it, as a value for the setting `timezone`. People count an offset east of
-- Greenwich. PostgreSQL follows POSIX, which counts west and takes any word before the number.
create function audit.zone(typed text) returns text language plpgsql immutable as $$
declare
    words text := regexp_replace(typed, '^\s+|\s+$', '', 'g');
    east  text[] := regexp_match(words, '^(?:utc|gmt|ut|z)?\s*([+-])\s*(0?\d|1[0-4])(?::?([0-5]\d))?$', 'i');
begin
    if east is not null then
        return format('UTC%s%s:%s', translate(east[1], '+-', '-+'), east[2], coalesce(east[3], '00'));
    elsif words ~* '^[a-z]*\s*[+-]?\s*\d[\d:.]*$' and words !~* '^(utc|gmt)0$' then
        raise invalid_parameter_value using message = format('%s is not a time zone', to_json(typed));
    end if;
    return words;
end $$;

-- The function's own setting keeps the zone from outlasting the call.
create function audit.moment_in(zone text, words text, last boolean) returns timestamptz
language plpgsql stable set timezone = 'UTC' as $$
begin
    perform set_config('timezone', zone, true);
    if words ~ '^\d.*[a-z]\s+ago$' then
        return now() + words::interval;
    elsif words ~ '^(\d{4}-\d\d?-\d\d?|\d{8}|today|yesterday)$' then
        return words::date::timestamptz + case when last then interval '1 day -1 microsecond' else '0' end;
    -- An offset from some other word, or an abbreviation that several countries use.
    elsif words ~ '\d\s*\(?[a-z]{2,}\s*[+-]?\s*\d|(?<![a-z])(ast|cst|ist)\M' then
        raise data_exception;
    elsif words ~ '^(now$|(\d{4}-\d\d?-\d\d?|\d{8}|today|yesterday)[t\s])' then
        return replace(words, ',', '.')::timestamptz;
    elsif words ~ '^\d\d?:\d\d' then
        return (to_char(current_date, 'YYYY-MM-DD ') || words)::timestamptz;
    elsif words ~ '^@\d+(\.\d+)?$' then
        return to_timestamp(substr(words, 2)::float8);
    end if;
    raise data_exception;
end $$;

-- A time as people type it. One with no zone is in the session's. A date alone is the start of
-- that day, or with `last` its final instant.
create or replace function audit.moment(typed text, last boolean default false) returns timestamptz
language plpgsql stable as $$
declare
    words text := lower(regexp_replace(typed, '^\s+|\s+$', '', 'g'));
    zone  text := substring(words from
        '(?<![a-z/])(?:(?:utc|gmt|ut|z)\s*[+-]\s*\d[\d:.]*|utc|gmt|[a-z]+/\S+)$|\s[+-]\s*\d[\d:]*$|(?<=:\d\d)[+-]\d[\d:]*$');
begin
    return audit.moment_in(coalesce(audit.zone(zone), current_setting('timezone')),
        rtrim(left(words, length(words) - coalesce(length(zone), 0))), last);
exception when data_exception then
    raise data_exception using
        message = format('%s is not a time', to_json(typed)),
        hint = 'Write 2025-03-01T14:30:00Z, "2025-03-01 14:30", "14:30 UTC+2", 2025-03-01, yesterday, now or "2h ago".';
end $$;
