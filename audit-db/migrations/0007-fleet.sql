-- Questions by Kubernetes namespace and Guest. The fleet's controller calls a VM NAMESPACE_NAME_UID,
-- with the first 8 digits of the Guest's UID. No name in Kubernetes has an underscore, and a tenant
-- chooses neither the first part nor the last. So Xen's own records say whose each VM is.

-- No row stands for a VM that is not the fleet's.
create function audit.fleet_name(vm text) returns table (namespace text, name text, uid text)
language sql immutable as $$
    select part[1], part[2], part[3]
    from regexp_match(vm, '^([a-z0-9-]+)_([a-z0-9.-]+)_([0-9a-f]{8})$') part where part is not null
$$;

create index on audit.log (split_part(subject_name, '_', 1), subject_name)
    where kind = 'create' and subject_class = 'guest';

-- The names of the VMs of a namespace, or of one Guest in it. A Guest that was deleted and made
-- again has had several.
create function audit.fleet_vms(in_namespace text, guest_name text default null) returns setof text
language plpgsql stable as $$
begin
    return query select distinct r.subject_name from audit.log r, audit.fleet_name(r.subject_name) f
        where r.kind = 'create' and r.subject_class = 'guest' and split_part(r.subject_name, '_', 1) = in_namespace
            and (guest_name is null or f.name = guest_name);
    if found then
        return;
    elsif guest_name is null then
        perform audit.unknown('namespace', in_namespace, null, array(
            select distinct f.namespace from audit.log r, audit.fleet_name(r.subject_name) f
            where r.kind = 'create' and r.subject_class = 'guest'));
    else
        perform audit.unknown('Guest', in_namespace || '/' || guest_name, null, array(
            select f.name from audit.fleet_vms(in_namespace) vm, audit.fleet_name(vm) f));
    end if;
end $$;
comment on function audit.fleet_vms is 'The names that the VMs of a namespace or a Guest have on the hosts.';

create type audit.fleet_exposure as (
    namespace text, name text, uid text, host text, boot uuid, guest text, serial bigint, domid integer, owner text,
    service text, version text, image_hash bytea, via text, period tstzrange, ended_by text
);

-- With no namespace it has every guest, also those that are not the fleet's.
create function audit.fleet_exposed(
    service text, during tstzrange default '(,)', on_host text default null, in_namespace text default null,
    via_toolstacks boolean default false
) returns setof audit.fleet_exposure language plpgsql stable set jit = off as $$
begin
    if in_namespace is not null then
        perform audit.fleet_vms(in_namespace);
    end if;
    return query select f.*, e.* from audit.exposed(service, during, on_host, via_toolstacks) e
        left join lateral audit.fleet_name(e.guest) f on true
        where in_namespace is null or f.namespace = in_namespace;
end $$;
comment on function audit.fleet_exposed is 'The guests that depended on a service VM, with their namespaces and Guests.';
