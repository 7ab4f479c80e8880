//! Generates a host's FLASK policy, and names privileges as an administrator writes them.
//!
//! The policy is `base.te`, the rights of `rights.txt` and each VM's `permit_hypercall` lines.
//! `checkpolicy` refuses it if any of them breaks a promise. The inputs are the administrator's.

mod compile;
mod generate;
mod promise;
mod tables;
mod vm;

pub use compile::{Error, compile};
pub use tables::{Right, operations, permissions, rights};
pub use vm::{GUEST_CONTEXT, PRIVATE_CONTEXT, Vm, context};

/// Is in the reason of each privilege that a `permit_hypercall` line gives.
pub const PERMITTED: &str = "its serviceVM block";

/// Something that a VM may do beyond what any guest may.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Privilege {
    /// As `permit_hypercall` names it, or else FLASK's name.
    pub hypercall: &'static str,
    pub reason: String,
}

/// What the policy gives a VM: its column of the paper's Table 2.
pub fn privileges(vm: &Vm) -> Vec<Privilege> {
    let of_class = vm.own_rights().map(|right| (right.permission, right.reason));
    let permitted = vm.permitted().map(|(_, gate)| (gate.permission, PERMITTED));
    let mut privileges: Vec<Privilege> = Vec::new();
    for (permission, reason) in of_class.chain(permitted) {
        let hypercall = tables::gate(permission).and_then(|gate| gate.name()).unwrap_or(permission);
        match privileges.iter_mut().find(|known| known.hypercall == hypercall) {
            Some(known) if known.reason.contains(reason) => {}
            Some(known) => known.reason = format!("{}; {reason}", known.reason),
            None => privileges.push(Privilege { hypercall, reason: reason.into() }),
        }
    }
    privileges
}

/// What to tell the administrator about a denial of FLASK's `class.permission`: the line that the
/// VM's `serviceVM` block lacks, and the promise that guards it, if one does.
pub fn missing_permit(permission: &str) -> Option<String> {
    let gate = tables::gate(permission)?;
    let line = format!("permit_hypercall(\"{}\")", gate.name()?);
    Some(match gate.promise {
        None => line,
        Some(promise) => format!("{line}, which `xoar image` checks: {}", promise.text),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_names_the_missing_line() {
        assert_eq!(missing_permit("xen.heap").unwrap(), r#"permit_hypercall("sysctl.availheap")"#);
        assert!(missing_permit("domain.create").unwrap().contains("only the Builder"));
        assert_eq!(missing_permit("xen.nothing"), None);
    }

    #[test]
    fn the_line_that_a_denial_names_grants_what_was_denied() {
        for gate in tables::GATES.iter().filter(|gate| gate.name().is_some()) {
            let permits = vec![gate.name().unwrap().to_owned()];
            let vm = Vm { permits, ..Vm::new("a", xen_abi::Class::Custom) };
            assert!(vm.permitted().any(|(_, granted)| granted.permission == gate.permission));
        }
    }
}
