//! A real Kubernetes control plane on loopback, and a web server for Images.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};

/// It ends with this process, which holds its standard input.
pub struct Plane {
    pub folder: PathBuf,
    script: Child,
}

impl Plane {
    pub fn start(name: &str, scheduler_options: &[&str]) -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        let folder = root.join("out/test-logs").join(name);
        let _ = std::fs::remove_dir_all(&folder);
        std::fs::create_dir_all(folder.parent().unwrap()).unwrap();
        let mut script = Command::new(root.join("scripts/kubernetes.sh"));
        let script = script.arg(&folder).args(scheduler_options);
        let script = script.stdin(Stdio::piped()).stdout(Stdio::piped());
        let (mut script, mut line) = (script.spawn().unwrap(), String::new());
        BufReader::new(script.stdout.take().unwrap()).read_line(&mut line).unwrap();
        assert!(line.contains("is ready"), "the control plane did not start");
        Self { folder, script }
    }

    pub fn stop(mut self) {
        self.script.wait().unwrap();
    }

    /// Runs `kubectl` with `input`, and returns its output or its complaint.
    pub fn kubectl(&self, arguments: &str, input: &Value) -> Result<String, String> {
        let mut kubectl = Command::new(self.folder.join("kubectl"));
        kubectl.env("KUBECONFIG", self.folder.join("admin.conf"));
        kubectl.env("KUBECACHEDIR", self.folder.join("cache")).args(arguments.split(' '));
        kubectl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut kubectl = kubectl.spawn().unwrap();
        let _ = kubectl.stdin.take().unwrap().write_all(input.to_string().as_bytes());
        let output = kubectl.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    #[track_caller]
    pub fn apply(&self, items: impl IntoIterator<Item = Value>) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items)});
        self.kubectl("create --validate=false -f -", &list).unwrap();
    }
}

pub async fn client(kubeconfig: &Path) -> kube::Client {
    let (file, options) =
        (Kubeconfig::read_from(kubeconfig).unwrap(), KubeConfigOptions::default());
    kube::Config::from_custom_kubeconfig(file, &options).await.unwrap().try_into().unwrap()
}

pub fn object(kind: &str, name: &str, spec: Value) -> Value {
    let is_own = ["Host", "Image", "Guest"].contains(&kind);
    let version = if is_own { xoar_fleet::resources::API_VERSION } else { "v1" };
    let metadata = match name.split_once('/') {
        Some((namespace, name)) => json!({"namespace": namespace, "name": name}),
        None => json!({"name": name}),
    };
    json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
}

/// The Secret of every simulated host.
pub fn secret() -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": "xoar-system", "name": "simulated"}})
}

/// A simulated host's address is its name, and is never dialled.
pub fn host(name: &str) -> Value {
    object("Host", name, json!({"address": format!("{name}:443"), "secret": "simulated"}))
}

/// Serves `content`, and returns its `url` and `sha256` and the count of its downloads.
pub fn serve(content: &'static [u8]) -> (Value, Arc<AtomicUsize>) {
    let (listener, count) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<AtomicUsize>::default());
    let (url, downloads) =
        (format!("http://{}/file", listener.local_addr().unwrap()), count.clone());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            downloads.fetch_add(1, SeqCst);
            let head = format!(
                "HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                content.len()
            );
            let _ = stream.write_all(&[head.as_bytes(), content].concat());
        }
    });
    let sha256 = hex::encode(ring::digest::digest(&ring::digest::SHA256, content));
    (json!({"url": url, "sha256": sha256}), count)
}
