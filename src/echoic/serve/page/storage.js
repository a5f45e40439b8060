// The chat, kept in the browser. Pictures would soon fill localStorage, so this is IndexedDB.
const done = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let opened = null;

async function store(mode) {
  if (!opened) {
    const request = indexedDB.open("echoic");
    request.onupgradeneeded = () => request.result.createObjectStore("chat");
    opened = done(request);
  }
  return (await opened).transaction("chat", mode).objectStore("chat");
}

export const load = async (key) => done((await store("readonly")).get(key));

export async function save(key, value) {
  const own = await store("readwrite");
  const request = own.put(value, key);
  own.transaction.commit(); // At once, since the page may be closing.
  return done(request);
}
