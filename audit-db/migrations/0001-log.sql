-- The log: append-only, with a hash chain for each host. It trusts a host for the content of that
-- host's own records, and for nothing else.

do $$
begin
    if to_regrole('xoar_host') is null then create role xoar_host; end if;
    if to_regrole('xoar_analyst') is null then create role xoar_analyst; end if;
end $$;

grant usage on schema audit to xoar_host, xoar_analyst;
alter default privileges in schema audit grant select on tables to xoar_analyst;
grant select on audit.migrations to xoar_analyst;

create table audit.hosts (
    host     text primary key,
    role     name not null unique,
    position bigint not null default 0,
    hash     bytea not null default ''
);
comment on table audit.hosts is 'Each host, the role that writes for it, and the head of its chain.';

create table audit.boots (
    boot          uuid primary key,
    host          text not null,
    position      bigint not null,
    started       timestamptz not null,
    last_sequence bigint not null,
    last_heard    timestamptz not null,
    closed        boolean not null
);
create index on audit.boots (host, position);
comment on table audit.boots is 'Each boot, the position of its first record, and whether a shutdown record closes it.';

create table audit.log (
    position       bigint not null,
    sequence       bigint not null check (sequence > 0),
    host_time      timestamptz not null check (isfinite(host_time)),
    received       timestamptz not null,
    count          bigint not null,
    actor_serial   bigint,
    subject_serial bigint,
    object_serial  bigint,
    actor_domid    integer,
    subject_domid  integer,
    object_domid   integer,
    boot           uuid not null,
    host           text not null,
    kind           text not null,
    actor_class    text,
    actor_name     text,
    subject_class  text,
    subject_name   text,
    object_class   text,
    object_name    text,
    detail         text not null,
    image_hash     bytea check (length(image_hash) = 32),
    hash           bytea not null,
    primary key (host, position),
    unique (boot, sequence),
    check (octet_length(concat(kind, actor_class, actor_name, subject_class, subject_name,
                               object_class, object_name, detail)) <= 512)
);
create index on audit.log (host_time);
comment on table audit.log is 'What Xen recorded. The actor asked; the subject is the VM; the object is its owner or service.';

-- What a host sent, as the fields that are hashed. src/verify.rs reads the same ones in the same
-- order by itself, because whoever can change the log can change this function too.
create function audit.content(r audit.log) returns text[] language sql stable
return array[
    r.host, r.boot::text, r.sequence::text, extract(epoch from r.host_time)::text, r.kind,
    r.count::text, r.actor_serial::text, r.actor_domid::text, r.actor_class, r.actor_name,
    r.subject_serial::text, r.subject_domid::text, r.subject_class, r.subject_name,
    r.object_serial::text, r.object_domid::text, r.object_class, r.object_name,
    r.detail, encode(r.image_hash, 'hex')];

create function audit.append() returns trigger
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
        -- A host can live on after its closing record, if its Toolstack fails before the power-off.
        closed = excluded.closed or b.closed and new.kind not in ('create', 'link');
    return new;
end $$;
revoke all on function audit.append from public;
create trigger append before insert on audit.log for each row execute function audit.append();

create function audit.refuse() returns trigger language plpgsql as $$
begin
    raise insufficient_privilege using message = format('the audit log is append-only: no %s', tg_op);
end $$;
create trigger append_only before update or delete or truncate on audit.log
    for each statement execute function audit.refuse();

grant insert on audit.log to xoar_host;

create procedure audit.add_login(role name, member_of name) language plpgsql as $$
begin
    if not exists (select from pg_roles where rolname = role) then
        execute format('create role %I login', role);
    end if;
    execute format('grant %I to %I', member_of, role);
end $$;
revoke all on procedure audit.add_login from public;
