-- Captures, saves, restores and migrations, and a guest's history through them. All of it is read
-- from the log when it is asked for. A move's id joins the records of two hosts, so their order of
-- arrival and their clocks decide nothing.

create index on audit.log (split_part(detail, ' ', 2)) where kind in ('move_out', 'move_in');
create index on audit.log (boot, subject_serial, sequence) where kind in ('move_out', 'move_in', 'move_end', 'resume');
create index on audit.log (boot, subject_serial) where kind = 'rename';
create index on audit.log (subject_name, host, position) where kind in ('create', 'rename') and subject_class = 'guest';
create index on audit.periods (boot, subject) where kind in ('life', 'build');

create view audit.move_halves as
select split_part(r.detail, ' ', 2) as id, split_part(r.detail, ' ', 1) as purpose, r.kind, r.host, r.boot, r.sequence,
    r.subject_serial as serial, r.subject_name as name, r.subject_class as class, r.object_name as owner,
    r.image_hash as recipients_hash, e.image_hash as end_hash,
    audit.span(r.time, coalesce(e.time, upper(u.period))) as period,
    coalesce(split_part(e.detail, ' ', 3), case when u.ended_by is not null then 'lost' end) as outcome
from audit.records r
join audit.uptimes u using (boot)
left join lateral (
    select e.time, e.detail, e.image_hash from audit.records e
    where e.boot = r.boot and e.subject_serial = r.subject_serial and e.sequence > r.sequence
        and e.kind = 'move_end' and e.actor_serial = r.actor_serial
    order by e.sequence limit 1
) e on true
where r.kind in ('move_out', 'move_in');
comment on view audit.move_halves is 'What one Mover did: the reading of a VM''s memory, or the filling of a new guest''s.';

-- Whether the guest went on where it was, before any later move of it began.
create function audit.resumed(sent audit.move_halves) returns boolean language sql stable as $$
    select coalesce((
        select r.kind = 'resume' from audit.log r
        where r.boot = sent.boot and r.subject_serial = sent.serial and r.sequence > sent.sequence
            and r.kind in ('move_out', 'resume')
        order by r.sequence limit 1), false)
$$;

-- A Mover's `done` says that the memory has arrived. The Toolstacks then decide which copy lives.
create function audit.migration_outcome(sent audit.move_halves, got audit.move_halves) returns text
language sql stable as $$
    select case
        when exists (select from audit.periods p where p.boot = got.boot and p.subject = got.serial
                     and p.kind = 'build' and p.ended_by = 'unpause')
          or exists (select from audit.log r where r.boot = got.boot and r.subject_serial = got.serial
                     and r.kind = 'move_out' and r.detail like 'migrate %') then 'done'
        when got.outcome = 'done' then case
            when audit.resumed(sent) or exists (
                select from audit.vms v where v.boot = got.boot and v.serial = got.serial and v.ended_by is not null)
            then 'discarded' else 'done' end
        when 'failed' in (sent.outcome, got.outcome) or audit.resumed(sent) then 'failed'
        when got.id is null then sent.outcome
        else got.outcome
    end
$$;

create view audit.moves as
select got.id, got.purpose, coalesce(sent.name, got.name) as guest, got.class, coalesce(sent.owner, got.owner) as owner,
    sent.host as source_host, sent.boot as source_boot, sent.serial as source_serial,
    got.host as target_host, got.boot as target_boot, got.serial as target_serial, got.name as target_guest,
    case got.purpose when 'migrate' then range_merge(got.period, coalesce(sent.period, got.period)) else got.period end as period,
    case got.purpose when 'migrate' then audit.migration_outcome(sent, got) else got.outcome end as outcome,
    coalesce(sent.recipients_hash, got.recipients_hash) as recipients_hash, null::bytea as core_hash
from audit.move_halves got
left join lateral (
    select * from audit.move_halves sent where sent.kind = 'move_out' and sent.id = got.id offset 0
) sent on true
where got.kind = 'move_in'
union all
select id, purpose, name, class, owner, host, boot, serial, null, null, null, null, period,
    case purpose when 'migrate' then audit.migration_outcome(sent, null) else outcome end,
    recipients_hash, case purpose when 'capture' then end_hash end
from audit.move_halves sent
where kind = 'move_out' and (purpose <> 'migrate' or not exists (
    select from audit.log got
    where got.kind = 'move_in' and split_part(got.detail, ' ', 2) = sent.id and got.detail like 'migrate %'));
comment on view audit.moves is 'Each capture, save, migration and restore. A restore has the id and the source of its save.';

-- The capture that made the core file with that SHA-256.
create function audit.capture_of(sha256 text) returns setof audit.moves language plpgsql stable set jit = off as $$
declare
    digits text := substring(lower(sha256) from '^\s*(?:sha256:|\\x)?([0-9a-f]{64})\s*$');
begin
    if digits is null then
        raise data_exception using message = format('%s is no SHA-256, which has 64 hexadecimal digits', coalesce(to_json(sha256), 'null'));
    end if;
    return query select * from audit.moves where core_hash = decode(digits, 'hex');
    if not found then
        raise undefined_object using
            message = format('no capture in the audit log has the SHA-256 %s', digits),
            hint = 'The file was changed or cut short, or the end of its capture has not reached this database.';
    end if;
end $$;

-- Each name that a guest has had, in the order of its host's chain.
create view audit.namings as
select r.host, r.position, r.boot, r.subject_serial as serial, r.subject_name as name,
    (select c.object_name from audit.log c
     where c.boot = r.boot and c.subject_serial = r.subject_serial and c.kind = 'create' limit 1) as owner
from audit.log r where r.kind in ('create', 'rename') and r.subject_class = 'guest';

-- The VMs one step after a guest, or one before it. They are at the other end of its moves, or have
-- its name under the same Toolstack, as after a reboot.
create function audit.kin(of_boot uuid, of_serial bigint, later boolean) returns table (boot uuid, serial bigint)
language sql stable as $$
    select far.boot, far.subject_serial
    from audit.log near join audit.log far on split_part(far.detail, ' ', 2) = split_part(near.detail, ' ', 2)
    where near.boot = of_boot and near.subject_serial = of_serial and near.kind in ('move_out', 'move_in')
        and far.kind in ('move_out', 'move_in') and far.kind <> near.kind and later = (near.kind = 'move_out')
    union all
    select other.boot, other.serial from audit.namings own, lateral (
        (select * from audit.namings n
         where later and n.name = own.name and n.host = own.host and n.position > own.position
             and n.owner is not distinct from own.owner
         order by n.position limit 1)
        union all
        (select * from audit.namings n
         where not later and n.name = own.name and n.host = own.host and n.position < own.position
             and n.owner is not distinct from own.owner
         order by n.position desc limit 1)
    ) other
    where own.boot = of_boot and own.serial = of_serial
$$;

-- Every VM that has had that name, all that those came from, and all that came from those. Two
-- restores of one file are therefore not in each other's history. `on_host` and `of_owner` choose
-- among guests of one name; the history still goes to every host.
create function audit.lineage(guest_name text, on_host text default null, of_owner text default null)
returns table (
    host text, boot uuid, serial bigint, domid integer, guest text, owner text, relation text,
    came_by text, came_from text, period tstzrange, ended_by text
) language plpgsql stable set jit = off as $$
#variable_conflict use_column
begin
    perform audit.require_host(on_host), audit.warn_of_gaps('(,)', null);
    return query
        with recursive reach (boot, serial, later, is_named) as (
            select n.boot, n.serial, way, true from audit.namings n, unnest(array[true, false]) way
            where n.name = guest_name and (on_host is null or n.host = on_host) and (of_owner is null or n.owner = of_owner)
            union
            select k.boot, k.serial, r.later, false from reach r, audit.kin(r.boot, r.serial, r.later) k
        ), found as (
            select boot, serial,
                case when bool_or(is_named) then 'named' when bool_or(later) then 'descendant' else 'ancestor' end as relation
            from reach group by boot, serial
        )
        select u.host, f.boot, f.serial, v.domid,
            coalesce((select n.name from audit.namings n where n.boot = f.boot and n.serial = f.serial order by n.position desc limit 1),
                     (select h.name from audit.move_halves h where h.boot = f.boot and h.serial = f.serial limit 1)),
            v.owner, f.relation, coalesce(m.purpose, 'create'), m.source_host,
            -- A VM whose `create` is in a gap may have lived through all of its boot.
            coalesce(v.period, u.period), case when v.period is null then u.ended_by else v.ended_by end
        from found f
        join audit.uptimes u using (boot)
        left join lateral (select * from audit.vms v where v.boot = f.boot and v.serial = f.serial limit 1) v on true
        left join lateral (select * from audit.moves m where m.target_boot = f.boot and m.target_serial = f.serial limit 1) m on true;
    if not found then
        perform audit.unknown('guest' || coalesce(' of ' || of_owner || ' named', ''), guest_name, on_host, array(
            select n.name from audit.namings n
            where (on_host is null or n.host = on_host) and (of_owner is null or n.owner = of_owner) limit 1000));
    end if;
end $$;
comment on function audit.lineage is 'The VMs that a guest has been, on every host.';

create function audit.exposure_of(
    guest_name text, during tstzrange default '(,)', on_host text default null, of_owner text default null,
    via_toolstacks boolean default false
) returns setof audit.exposure language plpgsql stable set jit = off as $$
declare
    vm    record;
    image audit.images;
begin
    for vm in select boot, serial, period * during as period from audit.lineage(guest_name, on_host, of_owner)
              where period && during loop
        for image in
            select * from audit.images where boot = vm.boot and period && vm.period
            union all
            select host, boot, serial, name, class, null, null, period, ended_by, '(,)' from audit.undescribed where boot = vm.boot
        loop
            return query select * from audit.dependants(image, vm.period, via_toolstacks) where serial = vm.serial;
        end loop;
    end loop;
end $$;
comment on function audit.exposure_of is 'Each service VM and image that a guest depended on, on every host.';
