//! Suggestions for misspelt words, and the words whose misspelling would drop a protection.

use crate::Refusal;

/// Each protection's key and where it belongs.
const PROTECTIONS: [(&str, &str); 16] = [
    ("manifest", "write manifest=NAME inside each vif string"),
    ("allow", "write allow = [ 'NAME: RULE' ] in a guest's file"),
    ("constraint_group", "write constraint_group=TAG inside each disk or vif string"),
    ("serviceVM", "write serviceVM { ... } in a service VM's file"),
    ("restart_policy", "write restart_policy [timer, \"10s\"] inside the serviceVM block"),
    ("allow_delegation", "write allow_delegation(\"NAME\") inside the serviceVM block"),
    ("permit_hypercall", "write permit_hypercall(\"NAME\") inside the serviceVM block"),
    ("max_guests", "write max_guests = N in a Toolstack's file"),
    ("max_guest_memory", "write max_guest_memory = MIB in a Toolstack's file"),
    ("transaction", "write transaction = 1 in a guest's file"),
    ("tx_deny", "write tx_deny = [ 'write:PATH', 'read:PATH' ] in a guest's file"),
    ("tx_check", "write tx_check = \"FILE\" in a guest's file"),
    ("tx_end", "write tx_end = \"policy\", \"ask\" or \"abort\" in a guest's file"),
    ("private", "write private = [ 'FILE' ] in a guest's file"),
    ("routes", "write routes = [ 'disk:PATH=private' ] in a private application's file"),
    ("files", "write files = [ 'PATH=VOLUME' ] in a private application's file"),
];

/// Other keys may well contain these.
const PLAIN_WORDS: [&str; 2] = ["routes", "files"];

fn letters(word: &str) -> String {
    word.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

pub fn distance(a: &str, b: &str) -> usize {
    strsim::osa_distance(&letters(a), &letters(b))
}

/// The known word that is most like `word`.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    known.into_iter().min_by_key(|candidate| distance(word, candidate))
}

/// Advice for a word that is not among the few `known` ones.
pub fn one_of<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    match nearest(word, known.iter().copied()) {
        Some(near) if distance(word, near) <= near.len() / 3 => format!("did you mean `{near}`?"),
        Some(_) => format!("use one of: {}", known.join(", ")),
        None => "there is none to choose from".into(),
    }
}

/// Refuses an unknown key that looks like a protection's.
pub fn refuse_protection(key: &str) -> Result<(), Refusal> {
    let typed = letters(key);
    let resembles = |name: &str| {
        distance(key, name) <= name.len() / 4
            || typed.contains(&letters(name)) && !PLAIN_WORDS.contains(&name)
            || name == "constraint_group" && (typed.starts_with("constr") || typed == "group")
            || name.starts_with("tx_") && (typed == "tx" || key.starts_with("tx_"))
    };
    let found = PROTECTIONS.iter().filter(|(name, _)| resembles(name));
    match found.min_by_key(|(name, _)| distance(key, name)) {
        Some((name, help)) => {
            let fault = if key == *name { "is out of place" } else { "is misspelt" };
            let message = format!("`{key}` {fault}, and ignoring it would drop a protection");
            Err(Refusal::new(message, *help))
        }
        None => Ok(()),
    }
}
