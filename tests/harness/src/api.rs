//! Talks to a Toolstack with `curl`, for what the `xoar` command would not send.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::{Output, Xoar};

impl Xoar {
    /// The address and the credentials folder of a Toolstack in the lab.
    pub fn lab_context(&self, toolstack: &str) -> (String, String) {
        let file = std::fs::read(self.home().join("contexts.json")).expect("reading the contexts");
        let all: Value = serde_json::from_slice(&file).expect("JSON");
        let context = &all["contexts"][self.context_of(toolstack)];
        let text = |key: &str| context[key].as_str().expect("such a Toolstack").to_owned();
        (text("address"), text("credentials"))
    }

    /// Issues a certificate of `toolstack`, which then goes by `name` as if it were a Toolstack.
    #[track_caller]
    pub fn issue(&self, toolstack: &str, name: &str, flags: &[&str]) -> Self {
        let folder = self.path(name);
        self.toolstack(toolstack)
            .xoar(&[&["credential", "issue", name, &folder], flags].concat())
            .ok();
        let (address, _) = self.lab_context(toolstack);
        self.xoar(&["context", "add", &self.context_of(name), &address, &folder]).ok();
        self.toolstack(name)
    }

    /// Sends `method` `path` and `body` to `toolstack`, with the client certificate of the
    /// Toolstack `identity`, or with none. The output is the response's body.
    #[track_caller]
    pub fn curl(
        &self,
        toolstack: &str,
        identity: Option<&str>,
        (method, path): (&str, &str),
        body: &[u8],
    ) -> Output {
        let (address, credentials) = self.lab_context(toolstack);
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--silent", "--show-error", "--noproxy", "*", "--request", method]);
        // A Toolstack that restarts forgets its connections without closing them.
        curl.args(["--max-time", "150"]);
        curl.args(["--connect-to", &format!("toolstack.xoar:443:{address}")]);
        curl.args(["--cacert", &format!("{credentials}/ca.pem")]);
        if let Some((_, folder)) = identity.map(|identity| self.lab_context(identity)) {
            let is_issued = Path::new(&folder).join("client.pem").exists();
            let files = format!("{folder}/{}", if is_issued { "client" } else { "admin" });
            curl.args(["--cert", &format!("{files}.pem"), "--key", &format!("{files}.key")]);
        }
        if !body.is_empty() {
            curl.args(["--data-binary", "@-"]);
        }
        Output::of(curl.arg(format!("https://toolstack.xoar{path}")), body)
    }
}
